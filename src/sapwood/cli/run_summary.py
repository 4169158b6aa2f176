"""A run's account in the terminal: its state, its scores, some replies and its diagnosis."""

from typing import Any, cast

from rich.table import Table

from sapwood.cli.terminal import out, print_findings, shown_prompt, shown_reply
from sapwood.core.figures import number
from sapwood.runs.account import Account
from sapwood.runs.reports import HeldOutScores
from sapwood.runs.run_folder import Run

SAMPLES = 4


def print_account(run: Run, account: Account | None = None) -> None:
    account = account or Account.of(run)
    out.print(f"\n{account.headline}", *filter(None, [account.error]), sep="\n", soft_wrap=True)
    ends = {name: row for name, row in (("before", account.first), ("after", account.latest)) if row}
    if ends:
        out.print("", _scores(account, ends), sep="")
    if not account.history.is_control:
        steps = {name: row["global_step"] for name, row in ends.items()}
        logged = {name: run.rollouts.read(x, "eval") for name, x in steps.items() if x not in account.offline_steps}
        if logged.get("after"):
            heading = "after" if logged.get("before") else f"at step {steps['after']}"
            out.print("", _replies(logged.get("before", []), logged["after"], heading), sep="")
        elif batch := run.rollouts.read(account.step, "train"):
            out.print("", _replies([], batch, "in the last batch"), sep="")
    print_findings(account.findings)
    for note in account.notes:
        out.print(f"\n{note}", soft_wrap=True)


def _scores(account: Account, ends: dict[str, HeldOutScores]) -> Table:
    result = account.result()
    headings = (f"{name} (step {row['global_step']})" for name, row in ends.items())
    table = Table("Held out", *(headings if account.first else [f"step {ends['after']['global_step']}"]))
    table.box, table.pad_edge = None, False
    table.add_row("reward (95% interval)", *(x["text"] for x in (result["first"], result["latest"]) if x))
    if result["gain"]:
        table.add_row("gain (paired, 95%)", "", result["gain"]["text"])
    for metric in ends["after"]:
        values = [cast(float | None, row.get(metric)) for row in ends.values()]
        if metric not in HeldOutScores.__annotations__ and any(value is not None for value in values):
            table.add_row(metric, *map(number, values))
    counts = zip(ends.values(), account.ends, strict=True)
    scored = (f"{row['episodes']} of {x.episodes}" if x.episodes else str(row["episodes"]) for row, x in counts)
    table.add_row("episodes scored", *scored)
    return table


def _replies(before: list[dict[str, Any]], after: list[dict[str, Any]], heading: str) -> Table:
    """A table of the replies before and after training, on the first few tasks whatever their scores."""

    def first_of_each_task(episodes: list[dict[str, Any]]) -> dict[int, dict[str, Any]]:
        return {episode["task"]: episode for episode in reversed(episodes) if episode["calls"] and not episode["role"]}

    def reply(episode: dict[str, Any] | None) -> str:
        return shown_reply(episode["calls"][-1]["text"] if episode else "")

    earlier, later = first_of_each_task(before), first_of_each_task(after)
    table = Table("Prompt", *(["before"] if earlier else []), heading, "reward", box=None, pad_edge=False)
    for task in sorted(later)[:SAMPLES]:
        episode = later[task]
        replies = [reply(earlier.get(task))] if earlier else []
        reward = "none" if episode["reward"] is None else f"{episode['reward']:.3g}"
        table.add_row(shown_prompt(episode["calls"][0]["messages"]), *replies, reply(episode), reward)
    return table
