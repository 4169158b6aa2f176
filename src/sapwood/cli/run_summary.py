"""A run's account in the terminal: its state, its scores, some replies and its diagnosis."""

from rich.table import Table

from sapwood.cli.terminal import out, print_findings
from sapwood.runs.account import Account
from sapwood.runs.run_folder import Run
from sapwood.runs.summary import summary_tables


def print_account(run: Run, account: Account | None = None) -> None:
    account = account or Account.of(run)
    out.print(f"\n{account.headline}", *filter(None, [account.error]), sep="\n", soft_wrap=True)
    for headings, *rows in summary_tables(run, account):
        table = Table(*headings, box=None, pad_edge=False)
        for row in rows:
            table.add_row(*row)
        out.print("", table, sep="")
    print_findings(account.findings)
    for note in account.notes:
        out.print(f"\n{note}", soft_wrap=True)
