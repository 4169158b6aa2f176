"""A run's account in the terminal: its state, its scores, some replies and its diagnosis."""

from collections.abc import Iterable, Sequence

from rich.table import Column, Table

from sapwood.cli.terminal import out, print_findings
from sapwood.core.records import Group
from sapwood.runs.account import Account
from sapwood.runs.class_tables import class_tables
from sapwood.runs.excerpts import Block
from sapwood.runs.instructions import instruction_tables
from sapwood.runs.metrics import RewardsByTask
from sapwood.runs.run_folder import Run
from sapwood.runs.summary import summary_tables, unsolved_tables
from sapwood.runs.unsolved import Unsolved


def print_account(run: Run, account: Account | None = None) -> None:
    account = account or Account.of(run)
    out.print(f"\n{account.headline}", *filter(None, [account.error]), sep="\n", soft_wrap=True)
    _print_blocks(summary_tables(run, account, out.width))
    print_findings(account.findings)
    for note in account.notes:
        out.print(f"\n{note}", soft_wrap=True)


def print_breakdown(groups: Sequence[Group], before: Sequence[Group] = ()) -> None:
    """An evaluation's results by class, with its confusion matrix, or by instruction, if its tasks have those."""
    scored, earlier = RewardsByTask.of(groups), RewardsByTask.of(before)
    if scored.confusion:
        _print_blocks(class_tables(scored.confusion, earlier.confusion, out.width))
    _print_blocks(instruction_tables(scored.instructions, earlier.instructions, out.width))


def print_unsolved(unsolved: Unsolved | None) -> None:
    if unsolved:
        _print_blocks(unsolved_tables(unsolved, out.width))


def _print_blocks(blocks: Iterable[Block]) -> None:
    has_caption = False
    for block in blocks:
        if isinstance(block, str) or not has_caption:
            out.print()
        if isinstance(block, str):
            out.print(block)
        else:
            table = Table(*map(_column, zip(*block, strict=True)), box=None, pad_edge=False, show_header=any(block[0]))
            for row in block[1:]:
                table.add_row(*row)
            out.print(table)
        has_caption = isinstance(block, str)


def _column(cells: Sequence[str]) -> Column:
    heading, *rest = cells
    is_count = all(cell.isdecimal() or cell == "·" for cell in rest)
    return Column(heading, justify="right" if is_count else "left", overflow="fold")
