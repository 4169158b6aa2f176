"""The tables that sum up a run, in the terminal and in a notebook: its held-out scores, and some replies."""

from collections.abc import Iterator
from typing import Any, cast

from sapwood.core.figures import number
from sapwood.runs.account import Account
from sapwood.runs.excerpts import Table, excerpt, shown_prompt, shown_reply
from sapwood.runs.reports import HeldOutScores
from sapwood.runs.run_folder import Run

SAMPLES = 4


def summary_tables(run: Run, account: Account) -> Iterator[Table]:
    ends = {name: row for name, row in (("before", account.first), ("after", account.latest)) if row}
    if ends:
        yield _scores(account, ends)
    if account.history.is_control:
        return
    steps = {name: row["global_step"] for name, row in ends.items()}
    logged = {name: run.rollouts.read(x, "eval") for name, x in steps.items() if x not in account.offline_steps}
    if logged.get("after"):
        heading = "after" if logged.get("before") else f"at step {steps['after']}"
        yield _replies(logged.get("before", []), logged["after"], heading)
    elif batch := run.rollouts.read(account.step, "train"):
        yield _replies([], batch, "in the last batch")


def _scores(account: Account, ends: dict[str, HeldOutScores]) -> Table:
    result = account.result()
    headings = (f"{name} (step {row['global_step']})" for name, row in ends.items())
    table = [["Held out", *(headings if account.first else [f"step {ends['after']['global_step']}"])]]
    table.append(["reward (95% interval)", *(x["text"] for x in (result["first"], result["latest"]) if x)])
    if result["gain"]:
        table.append(["gain (paired, 95%)", "", result["gain"]["text"]])
    for metric in ends["after"]:
        values = [cast(float | None, row.get(metric)) for row in ends.values()]
        if metric not in HeldOutScores.__annotations__ and any(value is not None for value in values):
            table.append([metric, *map(number, values)])
    counts = zip(ends.values(), account.ends, strict=True)
    scored = (f"{row['episodes']} of {x.episodes}" if x.episodes else str(row["episodes"]) for row, x in counts)
    table.append(["episodes scored", *scored])
    return table


def _replies(before: list[dict[str, Any]], after: list[dict[str, Any]], heading: str) -> Table:
    """A table of the replies before and after training, on the first few tasks whatever their scores."""

    def first_of_each_task(episodes: list[dict[str, Any]]) -> dict[int, dict[str, Any]]:
        return {episode["task"]: episode for episode in reversed(episodes) if episode["calls"] and not episode["role"]}

    def reply(episode: dict[str, Any] | None) -> str:
        return shown_reply(episode["calls"][-1]["text"] if episode else "")

    earlier, later = first_of_each_task(before), first_of_each_task(after)
    table = [["Prompt", *(["before"] if earlier else []), heading, "reward"]]
    chats = {task: later[task]["calls"][0]["messages"] for task in sorted(later)[:SAMPLES]}
    end_alike = len(chats) > 1 and len(set(map(shown_prompt, chats.values()))) == 1  # as with a fixed instruction
    for task, chat in chats.items():
        episode, prompt = later[task], excerpt(str(chat[-1]["content"]), 60) if end_alike else shown_prompt(chat)
        replies = [reply(earlier.get(task))] if earlier else []
        reward = "none" if episode["reward"] is None else f"{episode['reward']:.3g}"
        table.append([prompt, *replies, reply(episode), reward])
    return table
