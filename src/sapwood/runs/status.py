"""Whether a run is going, and if not, how it ended and why."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Literal

from sapwood.core.errors import SapwoodError
from sapwood.runs.reports import total_steps
from sapwood.runs.run_folder import Run
from sapwood.runs.stored import read_record, write_record
from sapwood.system.secrets import hide_secrets
from sapwood.system.watchdog import reporting_if_stuck

State = Literal["running", "finished", "stopped", "failed", "ended unexpectedly"]
MAX_ERROR_LENGTH = 20_000


@dataclass(frozen=True)
class Status:
    state: State
    error: str | None = None
    """Why it failed."""


def status_of(run: Run) -> Status:
    """A run that last recorded "running", and whose lock is free, had no chance to record its end."""
    if run.is_being_written():
        return Status("running")
    stored = _stored(run)
    if stored.state != "running" or run.is_being_written():  # a writer may have started meanwhile
        return stored
    return Status("ended unexpectedly") if _stored(run) == stored else _stored(run)


def _stored(run: Run) -> Status:
    """Early releases recorded no end. They saved the last checkpoint even if its evaluation was interrupted."""
    if stored := read_record(run.status_path, Status):
        return stored
    last, evaluations = total_steps(run.saved_config()), run.evaluations()
    is_complete = run.checkpoint_path(last).exists() and (not evaluations or evaluations[-1]["global_step"] == last)
    return Status("finished" if is_complete else "stopped")


@contextmanager
def recording_status(run: Run) -> Iterator[None]:
    """Wraps training, under the run's lock. A finished run stays so if an attempt to extend it changes nothing."""

    def progress() -> tuple[int, int]:
        return len(run.metrics()), total_steps(run.saved_config())

    def record(error: BaseException) -> None:
        with suppress(OSError, SapwoodError):  # as on a full disk. The error that ended the run matters more.
            write_record(run.status_path, Status("finished") if progress() == finished_at else _ended_by(error))

    finished_at = progress() if _stored(run).state == "finished" else None
    write_record(run.status_path, Status("running"))
    try:
        with reporting_if_stuck(record):
            yield
    except BaseException as error:
        record(error)
        raise
    write_record(run.status_path, Status("finished"))


def _ended_by(error: BaseException) -> Status:
    if isinstance(error, KeyboardInterrupt):
        return Status("stopped")
    text = str(error) if isinstance(error, SapwoodError | OSError) else "".join(traceback.format_exception(error))
    return Status("failed", hide_secrets(text).strip()[-MAX_ERROR_LENGTH:])
