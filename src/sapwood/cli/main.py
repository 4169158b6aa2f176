"""The commands. Each imports what it needs only when it runs, which keeps `--help` quick."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import sapwood
from sapwood.cli import jobs, serving, trained
from sapwood.cli.containment import ContainedGroup, whole_process
from sapwood.cli.process import as_command
from sapwood.core.errors import InputError
from sapwood.system.children import follow_parent

if TYPE_CHECKING:
    from sapwood.commands.job_memory import Fit
    from sapwood.commands.layout_memory import LayoutFit

app = typer.Typer(
    cls=ContainedGroup,
    help="Improve a model by reinforcement learning against your own reward.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML or TOML file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, such as loop.iterations=10.")
]


@app.command()
def init(
    template: Annotated[str, typer.Argument(metavar="[TEMPLATE]", help="A name from --list.")] = "first_run",
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to write it.")] = Path(),
    show: Annotated[bool, typer.Option("--list", help="Show the templates, and write nothing.")] = False,
) -> None:
    """Write a starter config: by default first_run.yaml, here."""
    from sapwood.cli.terminal import command
    from sapwood.commands import starters

    if show:
        for name, path in starters.templates().items():
            print(f"{name:18}  {starters.summary(path)}")
        return
    paths = list(map(str, starters.write_template(template, folder)))
    print(f"Wrote {' and '.join(paths)}. Change what you need, then:")
    print(*(f"  {command('train', path)}" for path in paths), sep="\n")


@app.command()
def train(
    config: ConfigFile,
    overrides: Overrides = None,
    server: Annotated[str | None, typer.Option(metavar="URL", help="Submit it as a job, and print its id.")] = None,
    poll: Annotated[bool, typer.Option("--poll", help="With --server, follow the job to its end.")] = False,
) -> None:
    """Train a model into a new run folder, or on a service."""
    if server:
        return jobs.submit(config, overrides or [], server, poll)
    if poll or server is not None:
        raise InputError("--server needs a URL, and --poll needs --server")

    from sapwood.cli.run_display import show_training
    from sapwood.commands import launch

    loaded = sapwood.load_config(config, overrides or [])
    return show_training(loaded, lambda on_step: launch.train(loaded, on_step=on_step))


@app.command()
def resume(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")],
    overrides: Overrides = None,
    allow_changed_tasks: Annotated[
        bool, typer.Option("--allow-changed-tasks", help="Resume even if the data has changed since the run began.")
    ] = False,
) -> None:
    """Continue a run from its newest whole checkpoint."""
    from sapwood.cli.run_display import show_training
    from sapwood.commands import launch

    config = launch.resumed_config(run, overrides or [])
    show_training(config, lambda on_step: launch.continue_run(config, allow_changed_tasks, on_step))


@app.command()
def preview(
    config: ConfigFile,
    overrides: Overrides = None,
    tokens: Annotated[
        bool, typer.Option("--tokens", help="Show each turn as the model's template writes it, and what is trained.")
    ] = False,
) -> None:
    """Print each task's prompt and answer as JSON Lines. No weights are loaded."""
    from sapwood.commands.preview import task_lines, token_lines
    from sapwood.config.schema import TEXT

    loaded = sapwood.load_config(config, overrides or [])
    if loaded.domain is not TEXT:
        raise InputError(f"the environment {loaded.env.name} is a simulator or a robot, and has no prompts to show")
    builder = sapwood.EnvGroupBuilder.from_config(loaded)
    ascii_only = sys.stdout.encoding.lower() != "utf-8"
    for line in token_lines(builder, loaded) if tokens else task_lines(builder, loaded.env.traits.is_supervised):
        print(json.dumps(line, ensure_ascii=ascii_only, default=str))
    sys.stdout.flush()
    counts = f"{len(builder.tasks)} tasks, of which {len(builder.tasks) - len(builder.training)} are held out."
    print(counts, *builder.notes_on_test_file(loaded.eval.max_tasks), sep="\n", file=sys.stderr)


@app.command()
def check(
    config: ConfigFile,
    overrides: Overrides = None,
    groups: Annotated[int, typer.Option(min=1, help="The most groups to sample from a language model.")] = 8,
    gpu_gb: Annotated[
        float | None,
        typer.Option(min=0.001, max=1e6, help="Only say whether the job fits GPUs of this size. It needs none."),
    ] = None,
) -> None:
    """Roll out one batch: does it fit, is there a learning signal, and how long will the run take? Nothing is kept."""
    from sapwood.cli.checkup import print_checkup, print_fit
    from sapwood.cli.terminal import err
    from sapwood.commands.check import check

    loaded = sapwood.load_config(config, overrides or [])

    def on_fit(fit: "Fit | LayoutFit") -> None:
        print_fit(fit, loaded)
        if not fit.can_load:  # in doubt, the batch is the better test
            raise typer.Exit(1)

    if gpu_gb:
        from sapwood.commands.fit import fit_on_card

        print_fit(fit := fit_on_card(loaded, gpu_gb), loaded)
        raise typer.Exit(0 if fit.fits else 1)
    with err.status("rolling out one batch and a short evaluation"):
        checkup = check(loaded, groups, on_fit)
    return print_checkup(checkup, loaded)


@app.command()
def report(run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]) -> None:
    """Write report.html into a run folder: curves, diagnosis and some episodes, in one file."""
    from sapwood.cli.run_summary import print_account
    from sapwood.runs.run_folder import Run
    from sapwood.service.dashboard.html_page import write_report

    path = write_report(run)
    with redirect_stdout(sys.stderr):  # scripts read the path from stdout
        print_account(Run(run))
    print(path)


@app.command("eval")
def evaluate(
    runs: Annotated[list[str], typer.Argument(metavar="RUN... [KEY=VALUE]...", help="Run folders, then overrides.")],
    plot: Annotated[Path | None, typer.Option(help="Where to write the PNG that overlays the runs.")] = None,
    data: Annotated[
        str | None, typer.Option(metavar="FILE", help="Score all its rows instead, in any form that env.path takes.")
    ] = None,
) -> None:
    """Score every checkpoint on the held-out tasks, or on another file. Several runs are overlaid."""
    from sapwood.cli.comparison import evaluate_runs

    evaluate_runs(runs, plot, data)


@app.command()
def sweep(
    config: ConfigFile,
    grid: Annotated[list[str], typer.Argument(metavar="KEY=A,B...", help="The values to try for each key.")],
    output_dir: Annotated[Path | None, typer.Option(help="By default runs/NAME-sweep, after the config.")] = None,
) -> None:
    """Train every combination, then compare them. Run it again to resume."""
    from sapwood.cli.comparison import run_sweep

    run_sweep(config, grid, output_dir or Path("runs", f"{config.stem}-sweep"))


app.command()(trained.export)
app.command()(trained.chat)
app.command()(trained.predict)
app.command()(serving.ui)
app.command()(serving.serve)
app.command()(serving.task_app)
app.add_typer(jobs.app, name="jobs")


def main() -> None:
    follow_parent()
    with whole_process(), as_command():
        app(prog_name="sapwood")
