"""`sapwood jobs`, and what `train --server` does."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import sapwood
from sapwood.core.errors import SapwoodError
from sapwood.core.figures import number

if TYPE_CHECKING:
    from sapwood.runs.reports import JobStatus, RunResult

app = typer.Typer(help="Manage a service's jobs.", no_args_is_help=True, rich_markup_mode=None)

JobId = Annotated[str, typer.Argument(metavar="JOB")]
Server = Annotated[
    str | None, typer.Option(metavar="URL", help="By default SAPWOOD_URL, or else the jobs in your data folder.")
]


@app.command("list")
def list_jobs(server: Server = None, limit: Annotated[int, typer.Option(min=1, help="Jobs to list.")] = 50) -> None:
    """List the newest jobs."""
    from sapwood.sdk.clients import JOBS_ROUTE
    from sapwood.sdk.connection import Connection

    jobs = Connection.to(server, None).request("GET", JOBS_ROUTE, params={"limit": limit}).json["jobs"]
    layout = "{:20}  {:11}  {:>9}  {:>6}  {:16}  {}"
    print(layout.format("job", "status", "step", "reward", "submitted", "model"))
    for job in jobs:
        step, reward = f"{job['step']}/{job['progress']['total_steps']}", _reward(job)
        submitted = time.strftime("%Y-%m-%d %H:%M", time.localtime(job["created"]))
        print(layout.format(job["job_id"], job["status"], step, reward, submitted, job["model"]))


@app.command()
def show(job: JobId, server: Server = None) -> None:
    """Print a job's status as JSON."""
    print(json.dumps(sapwood.RLJob.from_job_id(job, server).get_status(), indent=2))


@app.command()
def logs(job: JobId, server: Server = None) -> None:
    """Print a job's output."""
    print(sapwood.RLJob.from_job_id(job, server).get_logs().replace("\r", "\n"), end="")


@app.command()
def cancel(job: JobId, server: Server = None) -> None:
    """Stop a job. Its checkpoints are kept."""
    print(job, sapwood.RLJob.from_job_id(job, server).cancel()["status"])


@app.command()
def resume(
    job: JobId,
    server: Server = None,
    task_app_url: Annotated[str | None, typer.Option(metavar="URL", help="If the job's task app has moved.")] = None,
) -> None:
    """Continue an interrupted, failed or cancelled job, and wait for it."""
    found = sapwood.RLJob.from_job_id(job, server)
    found.resume(task_app_url)
    _follow(found)


def submit(config: Path, overrides: Sequence[str], server: str, poll: bool) -> None:
    job = sapwood.RLJob.from_config(config, server, overrides=overrides)
    print(job.submit(), flush=True)
    if poll:
        _follow(job)


def _reward(status: "JobStatus") -> str:
    """A status has a reward of 0 until a step has one, which those of a warm start may not."""
    warm_steps = result.get("warm_start_steps", 0) if (result := status.get("result")) else 0
    return number(status["reward"] if status["reward"] or status["step"] > warm_steps else None)


def _follow(job: "sapwood.RLJob") -> None:
    from sapwood.cli.terminal import err

    shown, warned = [""], set[str]()

    def show_change(status: "JobStatus") -> None:
        progress = f"  step {status['step']}/{status['progress']['total_steps']}  reward {_reward(status)}"
        if (line := status["status"] + (progress if status["step"] else "")) != shown[0]:
            shown[0] = line
            err.print(line)
        for finding in status["findings"]:
            if finding["rule"] not in warned:
                warned.add(finding["rule"])
                err.print("warning: {title}. {evidence} {advice}".format(**finding), style="yellow")

    try:
        result = job.poll_until_complete(interval=1.0, on_status=show_change)
    except KeyboardInterrupt:
        raise SapwoodError(f"stopped watching {job.job_id}. It has not been cancelled.") from None
    if result["status"] != "succeeded":
        raise SapwoodError(f"{job.job_id} {result['status']}. {result['error'] or ''}".strip())
    if account := result.get("result"):
        _print_result(account)
    elif held_out := result["held_out"]:  # an older service gives no more
        print(f"Held-out reward  {number(held_out['reward_mean'], held_out['reward_low'], held_out['reward_high'])}")
    print(f"Model id         {result['model_id']}")


def _print_result(result: "RunResult") -> None:
    if latest := result["latest"]:
        print(f"Held-out reward  {latest['text']} at step {latest['step']}")
    if (gain := result["gain"]) and (first := result["first"]):
        print(f"Gain             {gain['text']} since step {first['step']}")
    if (added := result.get("rl_gain")) and (warm := result["warm_start"]):  # an older service gives neither
        print(f"Gain from RL     {added['text']} since the warm start ended, at step {warm['step']}")
    for note in result["notes"]:
        print(note)
