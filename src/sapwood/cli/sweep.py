"""The `sweep` command, which ends in a table and a plot."""

import gc
import traceback
from collections.abc import Sequence
from pathlib import Path

import typer
from rich.table import Table

from sapwood.cli.progress import with_progress
from sapwood.cli.terminal import command, err, number, out, plain, short_path
from sapwood.commands.sweep import plan_sweep
from sapwood.config.saving import hide_secrets
from sapwood.core.errors import InputError, SapwoodError
from sapwood.runs.tables import write_table


def run_sweep(config: Path, arguments: Sequence[str], folder: Path) -> None:
    """A point that fails is reported, and the others still run."""
    points = plan_sweep(config, arguments, folder)
    failures: list[bool] = []  # whether each was a fault of the input
    for index, point in enumerate(points, start=1):
        err.print(f"run {index} of {len(points)}: {plain(point.label)}{' (finished)' * point.is_finished}")
        try:
            if not point.is_finished:
                with_progress(point.config, point.train, "To go on, run the same command again.")
        except typer.Exit:
            raise
        except Exception as error:
            report = str(error) if isinstance(error, SapwoodError) else traceback.format_exc()
            err.print(f"error: {plain(hide_secrets(report))}", style="red")
            failures.append(isinstance(error, InputError))
        gc.collect()  # the last model is held by reference cycles

    from sapwood.runs.plot import plot_held_out

    rows = [point.result() for point in points]
    write_table(folder / "sweep.csv", rows)
    curves = {point.label: evaluations for point in points if (evaluations := point.run.evaluations())}
    headings = (key.replace(".", "\n.") for key in points[0].settings)
    table = Table(*headings, "held out\nbefore", "after (95%)", "last batch", box=None, pad_edge=False)
    for point, row in zip(points, rows, strict=True):
        after = number(row.get("reward_mean"), row.get("reward_low"), row.get("reward_high"))
        scores = (number(row.get("reward_before")), after if row["finished"] else "failed")
        table.add_row(*map(plain, point.settings.values()), *scores, number(row["training_reward"]))
    out.print("", table, sep="")
    if curves:
        plot_held_out(curves, folder / "sweep.png")
    out.print(f"Wrote {short_path(folder / 'sweep.csv')}{' and sweep.png' * bool(curves)}", soft_wrap=True)
    scored = {
        point.run.folder: row["reward_mean"]
        for point, row in zip(points, rows, strict=True)
        if row["finished"] and row.get("reward_mean") is not None
    }
    if scored:
        best = short_path(max(scored, key=scored.__getitem__))
        out.print(f"To take the highest: {command('export', best, 'OUT')}", soft_wrap=True)
    if failures:
        kind = InputError if all(failures) else SapwoodError
        raise kind(f"{len(failures)} of {len(points)} runs failed")
