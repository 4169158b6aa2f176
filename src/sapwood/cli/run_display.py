"""What the terminal shows of training: its progress, and then its account and what to try next."""

from collections.abc import Callable

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from sapwood.cli.run_summary import print_account
from sapwood.cli.terminal import command, err, out, short_path
from sapwood.config.schema import Config
from sapwood.runs.account import Account
from sapwood.runs.pace import Pace
from sapwood.runs.reports import OnStep, StepMetrics
from sapwood.runs.run_folder import Run
from sapwood.system.children import STOPPED_STATUS, is_child


def show_training(config: Config, train: Callable[[OnStep], Run]) -> None:
    assert config.output_dir is not None
    run = with_progress(config, train, f"To go on: {command('resume', short_path(config.output_dir))}")
    print_account(run, account := Account.of(run))
    _print_next_steps(run, account)


def with_progress(config: Config, train: Callable[[OnStep], Run], how_to_resume: str) -> Run:
    total = config.total_steps
    columns = (SpinnerColumn(), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
    progress = Progress(*columns, console=err, refresh_per_second=2, disable=not err.is_terminal)
    pace = Pace(config)
    bar = progress.add_task(pace.status, total=total)

    def on_step(metrics: StepMetrics) -> None:
        pace.record(metrics)
        progress.update(bar, completed=pace.step, description=pace.status)
        if not err.is_terminal and (pace.step % config.log.every_steps == 0 or pace.step == total):
            err.print(f"step {pace.step}/{total}  {pace.status}")

    try:
        with progress:
            return train(on_step)
    except KeyboardInterrupt:
        err.print(f"Stopped, with step {_saved_step(config)} saved. {how_to_resume}")
        raise typer.Exit(STOPPED_STATUS if is_child() else 1) from None
    except Exception as error:
        if pace.step and not is_child():
            error.add_note(f"Step {_saved_step(config)} is saved. {how_to_resume}")
        raise


def _saved_step(config: Config) -> int:
    return Run(config.output_dir or "").saved_step()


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
            command("resume", folder, f"loop.iterations={2 * account.history.loop['iterations'] or 30}"),
        ]
    lines += ["Next, try     " + "\n              ".join(commands)]
    out.print("\n".join(lines), soft_wrap=True)
