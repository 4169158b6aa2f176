"""The tables that sum up a run, in the terminal and in a notebook: its scores, some replies, and what fails."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any, cast

from sapwood.core.figures import listed, number
from sapwood.runs.account import Account
from sapwood.runs.class_tables import class_tables
from sapwood.runs.excerpts import Block, Table, excerpt, shortened, shown_prompt, shown_reply
from sapwood.runs.instructions import instruction_tables
from sapwood.runs.reports import HeldOutScores
from sapwood.runs.run_folder import Run
from sapwood.runs.unsolved import Unsolved

SAMPLES = 4
_TEACHER_KL = "KL to the teacher (an episode)"


def summary_tables(run: Run, account: Account, width: int) -> Iterator[Block]:
    ends = {name: row for name, row in (("before", account.first), ("after", account.latest)) if row}
    if ends:
        yield _scores(account, ends)
    if not any("teacher_kl" in row for row in ends.values()) and (kls := account.history.values("teacher_kl")):
        yield [["Training", account.history.span], [_TEACHER_KL, number(fmean(kls))]]
    if not account.history.is_control:
        yield from _sample_replies(run, account, ends)
    if confusions := account.confusions:
        yield from class_tables(*confusions, width)
    yield from instruction_tables(*account.instructions, width)
    if unsolved := Unsolved.of(run, account):
        yield from unsolved_tables(unsolved, width, " The dashboard lists them all.")


def _sample_replies(run: Run, account: Account, ends: dict[str, HeldOutScores]) -> Iterator[Table]:
    steps = {name: row["global_step"] for name, row in ends.items()}
    logged = {name: run.rollouts.read(x, "eval") for name, x in steps.items() if x not in account.offline}
    if logged.get("after"):
        heading = "after" if logged.get("before") else f"at step {steps['after']}"
        yield _replies(logged.get("before", []), logged["after"], heading)
    elif batch := run.rollouts.read(account.step, "train"):
        is_teachers = "teacher_reward" in account.history.lines[-1]
        yield _replies([], batch, "the teacher's, in the last batch" if is_teachers else "in the last batch")


def unsolved_tables(unsolved: Unsolved, width: int, where_all: str = "") -> Iterator[Block]:
    """The examples are spread over the list, since a file's rows are often sorted by class."""
    numbers = list(unsolved.tasks)
    chosen = [numbers[len(numbers) * place // SAMPLES] for place in range(SAMPLES)]
    texts = [unsolved.tasks[task] for task in dict.fromkeys(chosen)]
    if not any(text.prompt for text in texts):
        which = "Their numbers are" if len(numbers) > 1 else "Its number is"
        yield f"{unsolved.headline} {which} {listed(list(map(str, numbers)))}."
        return
    yield unsolved.headline + where_all * (len(numbers) > len(texts))
    table = []
    for text in texts:
        said = {"Prompt": text.prompt, "  answer": text.answer, f"  reply at step {unsolved.text_step}": text.reply}
        room = width - max(map(len, said)) - 2
        table += [[name, shortened(x, room * (2 if name == "Prompt" else 1))] for name, x in said.items() if x]
    yield [["", ""], *table]


def _scores(account: Account, ends: dict[str, HeldOutScores]) -> Table:
    result = account.result()
    headings = (f"{name} (step {row['global_step']})" for name, row in ends.items())
    table = [["Held out", *(headings if account.first else [f"step {ends['after']['global_step']}"])]]
    table.append(["reward (95% interval)", *(x["text"] for x in (result["first"], result["latest"]) if x)])
    if result["gain"]:
        table.append(["gain (paired, 95%)", "", result["gain"]["text"]])
    if (warm := result["warm_start"]) and (added := result["rl_gain"]):
        table.append([f"warm start alone (step {warm['step']})", "", warm["text"]])
        table.append(["gain from RL (paired, 95%)", "", added["text"]])
    for metric in ends["after"]:
        values = [cast(float | None, row.get(metric)) for row in ends.values()]
        if metric not in HeldOutScores.__annotations__ and any(value is not None for value in values):
            table.append([_TEACHER_KL if metric == "teacher_kl" else metric, *map(number, values)])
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
