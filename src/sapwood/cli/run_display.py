"""What the terminal shows of training: its progress, and then its account and what to try next."""

import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from sapwood.cli.run_summary import print_account
from sapwood.cli.terminal import command, err, out, short_path
from sapwood.commands.launch import OnStep
from sapwood.config.schema import Config
from sapwood.core.figures import number
from sapwood.runs.account import Account
from sapwood.runs.reports import StepMetrics
from sapwood.runs.run_folder import Run
from sapwood.system.children import STOPPED_STATUS, is_child


def show_training(config: Config, train: Callable[[OnStep], Run]) -> None:
    assert config.output_dir is not None
    run = with_progress(config, train, f"To go on: {command('resume', short_path(config.output_dir))}")
    print_account(run, account := Account.of(run))
    _print_next_steps(run, account)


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


def _print_next_steps(run: Run, account: Account) -> None:
    folder, weights = short_path(run.folder), short_path(run.checkpoint_path(account.step))
    lines = ["", f"Reward curve  {short_path(run.plot_path)}", f"Weights       {weights}"]
    if run.gifs_folder.exists():
        lines += [f"GIFs          {short_path(run.gifs_folder)}"]
    commands = [command("report", folder)]
    if any(line["updates"] for line in account.history.lines):
        commands += [
            command("eval", folder),
            command("export", folder, "policy") if account.history.is_control else command("chat", folder),
            command("resume", folder, f"loop.iterations={2 * account.step}"),
        ]
    lines += ["Next, try     " + "\n              ".join(commands)]
    out.print("\n".join(lines), soft_wrap=True)
