"""What the terminal shows of `predict`: its progress, and then what it wrote."""

import logging
import time
from datetime import timedelta
from pathlib import Path

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from sapwood.cli.terminal import err
from sapwood.commands.predict.job import Predict

log = logging.getLogger(__name__)

LINE_SECONDS = 30.0
"""How often a line of progress is printed where there is no terminal."""


def show_prediction(job: Predict, out: Path) -> None:
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("rows  {task.description}", markup=False)
    progress = Progress(*columns, console=err, refresh_per_second=2, disable=not err.is_terminal)
    bar = progress.add_task("loading the model", total=job.total)
    done, earlier, began, printed = 0, None, 0.0, float("-inf")

    def on_progress(rows: int) -> None:
        nonlocal done, earlier, began, printed
        done, now = rows, time.monotonic()
        if earlier is None:
            earlier, began = rows, now
            if rows:
                err.print(f"Going on from an earlier attempt, which labelled {rows:,} rows.")
            return progress.update(bar, completed=rows)
        left = f"{timedelta(seconds=round((now - began) / (rows - earlier) * (job.total - rows)))} left"
        if not err.is_terminal and (now - printed > LINE_SECONDS or rows == job.total):
            err.print(f"row {rows}/{job.total}" + f"  {left}" * (rows - earlier > 1))
            printed = now
        return progress.update(bar, completed=rows, description=left)

    try:
        with progress:
            summary = job.run(on_progress)
    except KeyboardInterrupt:
        err.print(f"Stopped, with {done:,} of {job.total:,} rows kept. The same command goes on from there.")
        raise typer.Exit(1) from None
    except Exception as error:
        if done:
            error.add_note(f"{done:,} predictions are kept. The same command goes on from there.")
        raise
    if summary.first_error:
        counts = {"got no prediction": summary.unanswered, "were cut off (--max-tokens)": summary.cut_off}
        faults = " and ".join(f"{count:,} {fault}" for fault, count in counts.items() if count)
        message = "Of %s rows, %s. The column %s says why, as at %s"
        log.warning(message, f"{summary.rows:,}", faults, job.error_column, summary.first_error)
    print(f"Wrote {summary.rows:,} rows to {out}.")
    if summary.unanswered == summary.rows:
        raise typer.Exit(1)
