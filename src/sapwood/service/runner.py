"""Runs a service's jobs as child processes, and picks up those that a crash left behind."""

import os
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from sapwood.config.permissions import Permissions
from sapwood.config.saving import SECRET_VARIABLE
from sapwood.runs.run_folder import Run
from sapwood.service.job_folder import JobFolder
from sapwood.service.settings import Settings
from sapwood.service.store import Job, Status, Store
from sapwood.system.children import STOPPED_STATUS, start_sapwood
from sapwood.system.files import try_lock

GRACE_SECONDS = 10.0
"""How long a job that is told to stop has to save its step."""
MAX_KILLS = 5
"""A job fails once it has been killed this many times with no new checkpoint, as when it runs out of memory."""


@dataclass
class _Child:
    process: subprocess.Popen[bytes]
    log_start: int
    saved_step: int
    kill_at: float | None = None

    def stop(self) -> None:
        if self.kill_at is None:
            self.process.terminate()
            self.kill_at = time.monotonic() + GRACE_SECONDS
        elif time.monotonic() > self.kill_at:
            self.process.kill()

    def has_ended(self) -> bool:
        if self.process.poll() is None:
            return False
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)  # kill any subprocesses that it left behind
        assert self.process.stdin is not None
        self.process.stdin.close()
        return True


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
                child.stop()
                if child.has_ended():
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
            step, log_start = _newest_step(run), output.tell()
            event = ("resumed", f"from step {step}") if run.exists() else ("started", "")
            self._store.change(job.id, *event, status="running")
            self._before_each()
            process = start_sapwood(arguments, environment, output, keep_open=lock.fileno())
        self._children[job.id] = _Child(process, log_start, step)
        return None

    def _watch(self, job: Job, folder: JobFolder, run: Run) -> None:
        child = self._children[job.id]
        if job.cancelling:
            child.stop()
        has_ended = child.has_ended()
        if (step := _newest_step(run)) > child.saved_step:
            child.saved_step = step
            self._store.change(job.id, "checkpoint", f"step {step}")
        if not has_ended:
            return
        del self._children[job.id]
        code = child.process.returncode
        if code == 0:
            folder.delete_secrets()
            self._finish(job, "succeeded")
        elif job.cancelling:
            self._finish(job, "cancelled")
        elif 0 < code != STOPPED_STATUS:
            output = folder.log_path.read_bytes()[child.log_start :][-20_000:].decode(errors="replace")
            _, found, message = f"\n{output}".rpartition("\nerror: ")
            self._finish(job, "failed", (message if found else "\n".join(output.splitlines()[-20:])).strip())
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
