"""What the terminal shows while a run trains: a bar with the reward and the time left, or in a log a line a step."""

import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from sapwood.cli.summary import print_summary
from sapwood.cli.terminal import command, err, number, short_path
from sapwood.commands.launch import OnStep
from sapwood.config.schema import Config
from sapwood.runs.reports import StepMetrics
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
        elif metrics["reward"] is not None or not config.control.horizon:  # or no episode ended within this step
            score = f"reward {number(metrics['reward'])}"
        recent.append(time.monotonic())  # by the clock, so that evaluations and checkpoints count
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
