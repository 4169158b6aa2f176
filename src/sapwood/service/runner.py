"""Runs a service's jobs as child processes, and picks up those that a crash left behind."""

import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from sapwood.config.permissions import Permissions
from sapwood.core.errors import SapwoodError
from sapwood.runs.run_folder import Run
from sapwood.runs.status import Status as RunStatus
from sapwood.runs.stored import read_record, write_record
from sapwood.service.job_folder import JobFolder
from sapwood.service.job_process import JobLimits, JobProcess
from sapwood.service.settings import Settings
from sapwood.service.store import Job, Status, Store
from sapwood.system.children import STOPPED_STATUS, start_sapwood
from sapwood.system.files import try_lock
from sapwood.system.memory import LIMIT_VARIABLE
from sapwood.system.secrets import SECRET_VARIABLE

MAX_KILLS = 5
"""A job fails once it has been killed this many times with no new checkpoint, as when it runs out of memory."""
LOG_TAIL_BYTES = 20_000


@dataclass
class _Child:
    process: JobProcess
    log_start: int
    saved_step: int
    status_time: int | None
    """When the run's status was last written before this process began."""


class Runner:
    def __init__(self, settings: Settings, store: Store, owner: str, before_each: Callable[[], None]) -> None:
        self._settings, self._store, self._owner, self._before_each = settings, store, owner, before_each
        self._children: dict[str, _Child] = {}
        self._kills: Counter[tuple[str, int]] = Counter()

    def tick(self) -> None:
        busy = 0
        for job in self._store.unfinished(self._owner):
            folder, run = JobFolder(self._settings.data_dir, job.id), Run(self._settings.data_dir / job.run_folder)
            if job.id in self._children:
                self._watch(job, folder, run)
            elif job.cancelling or max(busy, len(self._children)) < self._settings.workers:
                try:
                    self._start(job, folder, run)
                except (OSError, ValueError) as error:
                    self._finish(job, "failed", f"the job could not be started: {error}")
            else:
                continue
            busy += not job.cancelling

    def stop(self) -> None:
        """Stops every job's process. Each saves its last completed step, and stays unfinished in the database."""
        while self._children:
            for job_id, child in list(self._children.items()):
                child.process.stop()
                if child.process.poll() is not None:
                    del self._children[job_id]
                    self._store.change(job_id, "interrupted", "the service stopped")
            time.sleep(0.05)

    def _start(self, job: Job, folder: JobFolder, run: Run) -> None:
        if (lock := try_lock(folder.lock_path)) is None:
            return None  # the job's process from before a service crash is still saving
        with lock, folder.log_path.open("ab") as output:
            if job.cancelling:
                return self._finish(job, "cancelled")
            arguments = folder.prepare_command(run)
            environment = _environment(job, self._settings.permissions) | folder.secrets()
            if not job.trusted:  # or it would size its caches for the whole machine
                environment[LIMIT_VARIABLE] = str(self._settings.max_job_memory_gb)
            step, log_start, status_time = _newest_step(run), output.tell(), _status_time(run)
            event = ("resumed", f"from step {step}") if run.exists() else ("started", "")
            self._store.change(job.id, *event, status="running")
            self._before_each()
            process = start_sapwood(arguments, environment, output, keep_open=lock.fileno())
        limits = (
            JobLimits() if job.trusted else JobLimits(self._settings.max_job_hours, self._settings.max_job_memory_gb)
        )
        self._children[job.id] = _Child(JobProcess(process, limits), log_start, step, status_time)
        return None

    def _watch(self, job: Job, folder: JobFolder, run: Run) -> None:
        child = self._children[job.id]
        if job.cancelling:
            child.process.stop()
        child.process.enforce_limits()
        code = child.process.poll()
        if (step := _newest_step(run)) > child.saved_step:
            child.saved_step = step
            self._store.change(job.id, "checkpoint", f"step {step}")
        if code is None:
            return
        with suppress(OSError):  # a full disk must not keep the job from ending
            folder.mask_log()
        del self._children[job.id]
        recorded = _recorded_end(run, child)
        if recorded == RunStatus("finished") and (code == 0 or child.process.exceeded):
            folder.delete_secrets()
            self._finish(job, "succeeded")
        elif job.cancelling:
            self._finish(job, "cancelled")
        elif child.process.exceeded:
            saved = f"Step {step} is saved, and the job can be resumed." if step else "No step is saved."
            _record_failure(run, error := f"{child.process.exceeded}. {saved}")
            self._finish(job, "failed", error)
        elif code == 0:
            self._finish(job, "failed", "its process exited before the run finished, as when native code calls exit(0)")
        elif 0 < code != STOPPED_STATUS:
            self._finish(job, "failed", (recorded and recorded.error) or _logged_error(folder, child.log_start))
        else:
            self._kills[job.id, step] += 1
            cause = "its process was " + (f"killed by signal {-code}" if code < 0 else "told to stop")
            if self._kills[job.id, step] < MAX_KILLS:
                self._store.change(job.id, "interrupted", cause)
            else:
                self._finish(job, "failed", f"{cause}, {MAX_KILLS} times since step {step}. It may lack memory.")

    def _finish(self, job: Job, status: Status, error: str | None = None) -> None:
        self._kills = Counter({key: count for key, count in self._kills.items() if key[0] != job.id})
        self._store.change(job.id, status, error or "", status=status, error=error, cancelling=False)


def _environment(job: Job, permissions: Permissions | None) -> dict[str, str]:
    """The job's environment. An untrusted job gets no secret variables, except `HF_TOKEN` and those allowed to it."""
    if job.trusted:
        return dict(os.environ)
    allowed = ("HF_TOKEN", *(permissions.variables if permissions else ()))
    kept = {name: x for name, x in os.environ.items() if name in allowed or not SECRET_VARIABLE.search(name)}
    return kept | {"PYTHON_DOTENV_DISABLED": "1"}


def _newest_step(run: Run) -> int:
    return max(run.checkpoint_steps(), default=0)


def _status_time(run: Run) -> int | None:
    return run.status_path.stat().st_mtime_ns if run.status_path.exists() else None


def _recorded_end(run: Run, child: _Child) -> RunStatus | None:
    """How the run folder says that this process ended. An earlier process's record would name the wrong cause."""
    with suppress(SapwoodError, OSError):
        return read_record(run.status_path, RunStatus) if _status_time(run) != child.status_time else None
    return None


def _record_failure(run: Run, error: str) -> None:
    """The job's process knows only that it was told to stop, so the service tells the run folder why."""
    if run.exists():
        with suppress(SapwoodError, OSError), run.locked():
            write_record(run.status_path, RunStatus("failed", error))


def _logged_error(folder: JobFolder, start: int) -> str:
    """The error of a process that failed before its run could record it."""
    start = max(start, folder.log_path.stat().st_size - LOG_TAIL_BYTES)
    output = folder.read_log(start, LOG_TAIL_BYTES).decode(errors="replace")
    _, found, message = f"\n{output}".rpartition("\nerror: ")
    return (message if found else "\n".join(output.splitlines()[-20:])).strip()
