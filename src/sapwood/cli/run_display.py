"""What the terminal shows of a run: its progress while it trains, and then a summary read from its folder."""

import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Table

from sapwood.cli.terminal import command, err, number, out, plain, print_findings, short_path, shown_prompt, shown_reply
from sapwood.commands.launch import OnStep
from sapwood.config.schema import Config
from sapwood.runs.diagnosis import History, diagnose
from sapwood.runs.metrics import mean_gain
from sapwood.runs.reports import HeldOutScores, StepMetrics
from sapwood.runs.run_folder import Run
from sapwood.system.children import STOPPED_STATUS, is_child


def show_training(config: Config, train: Callable[[OnStep], Run]) -> None:
    assert config.output_dir is not None
    run = with_progress(config, train, f"To go on: {command('resume', short_path(config.output_dir))}")
    print_summary(run, run.checkpoint_path(config.loop.iterations))


def with_progress(config: Config, train: Callable[[OnStep], Run], how_to_resume: str) -> Run:
    total = config.loop.iterations
    columns = (SpinnerColumn(), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
    progress = Progress(*columns, console=err, refresh_per_second=2, disable=not err.is_terminal)
    bar = progress.add_task("loading the model and starting", total=total)
    recent: deque[float] = deque(maxlen=20)
    score = "no episode has ended yet"

    def on_step(metrics: StepMetrics) -> None:
        nonlocal score
        step = metrics["step"]
        if config.control.is_cloning:
            score = f"loss {number(metrics['loss'])}"
        elif metrics["reward"] is not None or not config.control.horizon:  # otherwise no episode has just ended
            score = f"reward {number(metrics['reward'])}"
        recent.append(time.monotonic())  # wall-clock time, so that evaluations and checkpoints count
        pace = (recent[-1] - recent[0]) / (len(recent) - 1) if len(recent) > 1 else metrics["step_seconds"]
        left = timedelta(seconds=round(pace * (total - step)))
        status = f"{score}  {left} left"
        progress.update(bar, completed=step, description=status)
        if not err.is_terminal and (step % config.log.every_steps == 0 or step == total):
            err.print(f"step {step}/{total}  {status}")

    try:
        with progress:
            return train(on_step)
    except KeyboardInterrupt:
        err.print(f"Stopped, with step {_saved_step(config)} saved. {how_to_resume}")
        raise typer.Exit(STOPPED_STATUS if is_child() else 1) from None
    except Exception as error:
        if recent and not is_child():
            error.add_note(f"Step {_saved_step(config)} is saved. {how_to_resume}")
        raise


def _saved_step(config: Config) -> int:
    return max(Run(config.output_dir or "").checkpoint_steps(), default=0)


SAMPLES = 4


def print_summary(run: Run, checkpoint: Path) -> None:
    history = History.of(run)
    steps, rows, since = len(history.lines), history.evaluations, history.since
    ends = {"before": rows[0], "after": rows[-1]} if len(rows) > 1 else dict(zip(["after"], rows, strict=False))
    episodes = {name: run.rollouts.read(row["global_step"], "eval") for name, row in ends.items()}
    if ends:
        out.print("", _scores(ends, episodes), sep="")
    if not history.is_control and (shown := episodes.get("after") or run.rollouts.read(steps, "train")):
        out.print("", _replies(episodes.get("before", []) if episodes.get("after") else [], shown), sep="")

    print_findings(diagnose(history))

    notes = [""]
    if since:
        notes += [f"The tasks or their scoring changed after step {since - 1}, so earlier scores are not shown.", ""]
    skipped = sum(not line["updates"] for line in history.lines)
    if skipped:
        notes += [f"{skipped} of {steps} steps had no learning signal, and left the weights as they were.", ""]
    folder = short_path(run.folder)
    notes += [f"Reward curve  {short_path(run.plot_path)}", f"Weights       {short_path(checkpoint)}"]
    if run.gifs_folder.exists():
        notes += [f"GIFs          {short_path(run.gifs_folder)}"]
    commands = [command("report", folder)]
    if skipped < steps:
        commands += [
            command("eval", folder),
            command("export", folder, "policy") if history.is_control else command("chat", folder),
            command("resume", folder, f"loop.iterations={2 * steps}"),
        ]
    notes += ["Next, try     " + "\n              ".join(commands)]
    out.print("\n".join(notes), soft_wrap=True)


def _scores(ends: dict[str, HeldOutScores], episodes: dict[str, list[dict[str, Any]]]) -> Table:
    def reward(row: HeldOutScores) -> str:
        return number(row["reward_mean"], row["reward_low"], row["reward_high"])

    def scored(name: str) -> str:
        return str(ends[name]["episodes"]) + (f" of {len(episodes[name])}" if episodes[name] else "")

    headings = (f"{name} (step {row['global_step']})" for name, row in ends.items())
    table = Table("Held out", *headings, box=None, pad_edge=False)
    table.add_row("reward (95% interval)", *map(reward, ends.values()))
    before, after = (_task_means(episodes.get(name, [])) for name in ("before", "after"))
    if gains := [after[task] - before[task] for task in before.keys() & after.keys()]:
        table.add_row("gain (paired, 95%)", "", number(*mean_gain(gains).values()))
    for metric in ends["after"]:
        if metric not in HeldOutScores.__annotations__:
            table.add_row(plain(metric), *(number(cast(float, row.get(metric))) for row in ends.values()))
    table.add_row("episodes scored", *map(scored, ends))
    return table


def _task_means(episodes: list[dict[str, Any]]) -> dict[int, float]:
    scored = [episode for episode in episodes if episode["reward"] is not None]
    return {task: fmean(e["reward"] for e in same) for task, same in groupby(scored, lambda e: e["task"])}


def _replies(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> Table:
    """A table of the replies before and after training, on the first few tasks whatever their scores."""

    def first_of_each_task(episodes: list[dict[str, Any]]) -> dict[int, dict[str, Any]]:
        return {episode["task"]: episode for episode in reversed(episodes) if episode["calls"] and not episode["role"]}

    def reply(episode: dict[str, Any] | None) -> str:
        return shown_reply(episode["calls"][-1]["text"] if episode else "")

    earlier, later = first_of_each_task(before), first_of_each_task(after)
    table = Table("Prompt", *(["before"] if earlier else []), "after", "reward", box=None, pad_edge=False)
    for task in sorted(later)[:SAMPLES]:
        episode = later[task]
        replies = [reply(earlier.get(task))] if earlier else []
        reward = "none" if episode["reward"] is None else f"{episode['reward']:.3g}"
        table.add_row(shown_prompt(episode["calls"][0]["messages"]), *replies, reply(episode), reward)
    return table
