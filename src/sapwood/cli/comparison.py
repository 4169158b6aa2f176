"""The `eval` and `sweep` commands, which each compare runs in a table and a plot."""

import gc
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import typer
from rich.table import Table

from sapwood.cli.run_display import with_progress
from sapwood.cli.run_summary import print_breakdown, print_unsolved
from sapwood.cli.terminal import command, err, out, short_path
from sapwood.commands.evaluate import OfflineEvaluator
from sapwood.commands.sweep import plan_sweep
from sapwood.core.errors import InputError, SapwoodError
from sapwood.core.figures import listed, number
from sapwood.runs.account import Account
from sapwood.runs.provenance import Provenance
from sapwood.runs.run_folder import Run
from sapwood.runs.unsolved import Unsolved
from sapwood.system.files import write_table

_SHOWN_ALREADY = ("checkpoint", "global_step", "episodes", "constant_reward", "reward_mean", "reward_std", "reward_low")


def evaluate_runs(arguments: Sequence[str], plot: Path | None, data: str | None) -> None:
    """An argument with `=` is an override, unless it is a folder, as a sweep's runs are."""
    folders = [argument for argument in arguments if "=" not in argument or Path(argument).is_dir()]
    overrides = [argument for argument in arguments if argument not in folders]
    if not folders:
        raise InputError("name at least one run folder")
    evaluators = {folder: OfflineEvaluator(folder, overrides, data=data) for folder in folders}
    curves = {}
    for folder, evaluator in evaluators.items():
        rows = evaluator.evaluate(lambda row: err.print(f"scored {row['checkpoint']}"))
        name = Path(folder).resolve().name
        curves[folder if name in curves else name] = rows
        if evaluator.data_name:
            out.print(f"\nScores on {evaluator.data_name}, which are kept apart from the run's held-out scores.")
        out.print("", _checkpoints(rows), sep="")
        if rows and "constant_reward" in rows[0]:
            out.print(f"The best constant answer earns {number(rows[0]['constant_reward'])}.")
        print_breakdown(evaluator.last_groups, evaluator.start_groups if len(rows) > 1 else ())
        print_unsolved(
            Unsolved.in_one(max(evaluator.scored, default=0), evaluator.last_groups, evaluator.provenance.bounds)
        )
        out.print(f"\nWrote {short_path(evaluator.csv_path)} and {short_path(evaluator.plot_path)}", soft_wrap=True)
        if any(evaluator.gifs_folder.glob("*.gif")):
            out.print(f"The GIFs are in {short_path(evaluator.gifs_folder)}", soft_wrap=True)
    _warn_unless_comparable([evaluator.provenance for evaluator in evaluators.values()])
    if plot or len(curves) > 1:
        from sapwood.runs.plot import plot_held_out

        plot = plot or evaluators[folders[0]].plot_path.with_name("comparison.png")
        plot_held_out(curves, plot)
        out.print(f"The runs are overlaid in {short_path(plot)}", soft_wrap=True)


def _warn_unless_comparable(runs: Sequence[Provenance]) -> bool:
    if names := list(dict.fromkeys(name for run in runs[1:] for name in runs[0].differences(run))):
        out.print(f"These runs differ in {listed(names)}, so their scores can't be compared.", style="yellow")
    return not names


def _checkpoints(rows: Sequence[Mapping[str, Any]]) -> Table:
    hidden = {*_SHOWN_ALREADY, "reward_high", "gain", "gain_low", "gain_high"}
    others = [name for name in dict.fromkeys(name for row in rows for name in row) if name not in hidden]
    table = Table("step", "reward (95%)", "gain over step 0 (95%)", box=None, pad_edge=False)
    for name in others:
        table.add_column(name, overflow="fold")
    for row in rows:
        reward = number(row["reward_mean"], row["reward_low"], row["reward_high"])
        gain = number(row.get("gain"), row.get("gain_low"), row.get("gain_high")) if row["global_step"] else ""
        table.add_row(str(row["global_step"]), reward, gain, *(number(row.get(name)) for name in others))
    return table


def run_sweep(config: Path, arguments: Sequence[str], folder: Path) -> None:
    """Trains each combination of settings. One that fails is reported, and the others still run."""
    points = plan_sweep(config, arguments, folder)
    failures: list[bool] = []  # for each failed run, whether it was an InputError
    for index, point in enumerate(points, start=1):
        err.print(f"run {index} of {len(points)}: {point.label}{' (finished)' * point.is_finished}")
        try:
            if not point.is_finished:
                with_progress(point.config, point.train, "To go on, run the same command again.")
        except typer.Exit:
            raise
        except Exception as error:
            report = str(error) if isinstance(error, SapwoodError) else traceback.format_exc()
            err.print(f"error: {report}", style="red")
            failures.append(isinstance(error, InputError))
        gc.collect()  # the last model is held by reference cycles

    from sapwood.runs.plot import plot_held_out

    rows = [point.result() for point in points]
    write_table(folder / "sweep.csv", rows)
    begun = (point for point in points if point.run.exists())
    curves = {point.label: scores for point in begun if (scores := Account.of(point.run).scores)}
    headings = (key.replace(".", "\n.") for key in points[0].settings)
    table = Table(*headings, "held out\nbefore", "after (95%)", "last batch", box=None, pad_edge=False)
    for point, row in zip(points, rows, strict=True):
        after = number(row.get("reward_mean"), row.get("reward_low"), row.get("reward_high"))
        cells = (number(row.get("reward_before")), after if row["finished"] else "failed")
        table.add_row(*point.settings.values(), *cells, number(row["training_reward"]))
    out.print("", table, sep="")
    if curves:
        plot_held_out(curves, folder / "sweep.png")
    out.print(f"Wrote {short_path(folder / 'sweep.csv')}{' and sweep.png' * bool(curves)}", soft_wrap=True)
    finished = ((point, row) for point, row in zip(points, rows, strict=True) if row["finished"])
    scored = {point.run.folder: row["reward_mean"] for point, row in finished if row.get("reward_mean") is not None}
    if _warn_unless_comparable([Run(folder).provenance() for folder in scored]) and scored:
        best = short_path(max(scored, key=scored.__getitem__))
        out.print(f"To export the best run: {command('export', best, 'OUT')}", soft_wrap=True)
    if failures:
        kind = InputError if all(failures) else SapwoodError
        raise kind(f"{len(failures)} of {len(points)} runs failed")
