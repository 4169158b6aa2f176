"""`JobQueue`: a service's queue. It accepts, describes, cancels and resumes jobs, and keeps its runner going."""

import hashlib
import json
import logging
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from sapwood.config.permissions import permit_url, restricted_to
from sapwood.config.schema import TEXT
from sapwood.core.errors import InputError
from sapwood.net.server import ApiError
from sapwood.runs.account import Account
from sapwood.runs.reports import JobStatus
from sapwood.runs.run_folder import Run
from sapwood.service.job_folder import JobFolder
from sapwood.service.job_process import GRACE_SECONDS
from sapwood.service.runner import Runner
from sapwood.service.settings import Settings
from sapwood.service.store import ACTION_POLICY, UNFINISHED, Job, Store
from sapwood.service.submission import Submission, accept, check_app
from sapwood.system.files import try_lock

log = logging.getLogger(__name__)

TICK_SECONDS = 0.2
_RESUMABLE = ("interrupted", "failed", "cancelled")


def model_id(job: Job, step: int | None = None) -> str:
    return f"rl:{job.id}" + ("" if step is None else f":{step}")


class JobQueue:
    def __init__(self, settings: Settings, before_each: Callable[[], None] = lambda: None) -> None:
        """`before_each` is called as a job's process is about to start."""
        self._before_each = before_each
        self._settings = settings
        self.store = Store(settings.data_dir / "jobs.db")
        # Every `sapwood serve` on a data folder has the same owner id, so it takes over its predecessor's jobs.
        self._owner = "serve" if settings.permissions else f"script-{secrets.token_hex(8)}"
        self._lock = threading.Lock()

    @contextmanager
    def running(self) -> Iterator[None]:
        if (lock := try_lock(self._owner_path(self._owner), patience=1.0)) is None:
            raise InputError(f"another service is using {self._settings.data_dir}. Stop it, or give --data-dir.")
        runner, stop = Runner(self._settings, self.store, self._owner, self._before_each), threading.Event()

        def work() -> None:
            while not stop.wait(TICK_SECONDS):
                try:
                    runner.tick()
                except Exception:  # such as a full disk, which may be temporary
                    log.exception("The job runner failed, and will try again")
                    stop.wait(5)
            runner.stop()

        thread = threading.Thread(target=work, name="job runner")
        with lock:
            thread.start()
            try:
                yield
            finally:
                stop.set()
                thread.join()
                if self._settings.permissions is None:
                    self._owner_path(self._owner).unlink()
                    for job in self.store.unfinished(self._owner):
                        log.warning("%s stops with its script. To go on: sapwood jobs resume %s", job.id, job.id)

    def submit(self, submission: Submission, idempotency_key: str | None) -> Job:
        digest = hashlib.sha256(json.dumps(submission.model_dump(), sort_keys=True).encode()).hexdigest()
        if existing := self._existing(idempotency_key, digest):
            return existing
        job_id = f"job_{secrets.token_hex(8)}"
        folder, limit = self.folder(job_id), int(self._settings.max_upload_mb * 1e6)
        try:
            config = accept(submission, folder.path, self._settings.permissions, limit)
            folder.write(config, submission.secret_keys)
            with self._lock:
                if existing := self._existing(idempotency_key, digest):  # the same request came twice at once
                    return existing
                job = Job(
                    id=job_id,
                    created=time.time(),
                    owner=self._owner,
                    run_folder=str(self._claim(config.output_dir) or Path("jobs", job_id, "run")),
                    model=config.model.name if config.domain is TEXT else ACTION_POLICY,
                    steps=config.total_steps,
                    episodes_per_step=config.loop.batch_size * config.loop.group_size,
                    idempotency_key=idempotency_key,
                    request_digest=digest,
                    trusted=self._settings.permissions is None,
                )
                self.store.add(job)
                return job
        finally:
            if self.store.get(job_id) is None:
                shutil.rmtree(folder.path, ignore_errors=True)

    def _existing(self, idempotency_key: str | None, digest: str) -> Job | None:
        """The job already created with this idempotency key, if any. Otherwise, raises if the queue is full."""
        existing = self.store.with_idempotency_key(idempotency_key)
        if existing and existing.request_digest != digest:
            raise ApiError(409, f"this Idempotency-Key was used for {existing.id}, which is a different job")
        if not existing:
            self._require_room()
        return existing

    def _require_room(self) -> None:
        limit = self._settings.max_queued_jobs
        if len(self.store.unfinished(self._owner)) >= limit + self._settings.workers:
            raise ApiError(429, f"{limit} jobs are waiting, which is this service's limit (--max-queued-jobs)")

    def _claim(self, output_dir: Path | None) -> Path | None:
        if output_dir:
            Run(output_dir).require_empty()
            for job in self.store.newest():
                if job.run_folder == str(output_dir) and self.status(job) in UNFINISHED:
                    raise InputError(f"{job.id} will write to {output_dir}. Choose another output_dir.")
        return output_dir

    def cancel(self, job: Job) -> Job:
        """Cancels the job, and waits until its process has exited."""
        if not job.is_finished:
            owner = self._owner if self.status(job) == "interrupted" else job.owner
            self.store.change(job.id, "cancelling", cancelling=True, owner=owner)
        deadline = time.monotonic() + GRACE_SECONDS + 5
        while not (job := self.get(job.id)).is_finished and time.monotonic() < deadline:
            time.sleep(0.05)
        return job

    def resume(self, job: Job, app_url: str | None, app_key: str) -> Job:
        """Queues a stopped job again. One that is queued, running or succeeded is left as it is."""
        if app_key and not app_url:
            raise InputError("task_app_api_key needs task_app_url: a key is sent only to the URL given with it")
        if self.status(job) not in _RESUMABLE:
            return job
        if job.trusted and self._settings.permissions:
            raise ApiError(403, f"{job.id} was started by a script. Resume it on that machine, with no server's URL.")
        if app_url:
            with restricted_to(self._settings.permissions):
                permit_url(app_url)
            moved = self.folder(job.id).with_app(app_url, app_key)
            check_app(moved[0])
        with self._lock:
            if self.status(self.get(job.id)) in _RESUMABLE:
                self._require_room()
                if app_url:
                    self.folder(job.id).write(*moved)
                self.store.change(job.id, "queued", owner=self._owner, status="queued", cancelling=False, error=None)
        return self.get(job.id)

    def get(self, job_id: str) -> Job:
        if (job := self.store.get(job_id)) is None:
            raise ApiError(404, f"there is no job {job_id!r}")
        return job

    def folder(self, job_id: str) -> JobFolder:
        return JobFolder(self._settings.data_dir, job_id)

    def run(self, job: Job) -> Run:
        return Run(self._settings.data_dir / job.run_folder)

    def checkpoints(self, job: Job) -> dict[int, Path]:
        run = self.run(job)
        return {step: run.checkpoint_path(step) for step in run.checkpoint_steps()}

    def status(self, job: Job) -> str:
        """An unfinished job is "interrupted" if the service that owns it has ended."""
        if job.is_finished or job.owner == self._owner:
            return job.status
        if (path := self._owner_path(job.owner)).exists():
            if (lock := try_lock(path, shared=True)) is None:
                return job.status
            lock.close()
        return "interrupted"

    def describe(self, job: Job) -> JobStatus:
        run = self.run(job)
        try:
            account = Account.of(run)
        except (InputError, OSError):  # the run has not begun, is removing its folder, or is damaged
            account = None
        lines = account.history.lines if account else []
        step = len(lines)
        reward = next((x["reward"] for x in reversed(lines) if x["reward"] is not None), None)
        loss = next((x["loss"] for x in reversed(lines) if x["loss"] is not None), 0.0)
        has_succeeded, can_chat = job.status == "succeeded", job.model != ACTION_POLICY
        return {
            "job_id": job.id,
            "status": self.status(job),
            "created": job.created,
            "model": job.model,
            "step": step,
            "reward": reward or 0.0,
            "loss": loss,
            "progress": {
                "current_rollout": step * job.episodes_per_step,
                "total_rollouts": job.steps * job.episodes_per_step,
                "total_steps": job.steps,
            },
            "held_out": account.latest if account else None,
            "result": account.result() if account else None,
            "findings": list(map(asdict, account.findings if account else ())),
            "final_reward": reward if job.is_finished else None,
            "model_id": model_id(job) if has_succeeded and can_chat else None,
            "checkpoints": [
                {"step": saved, "path": str(path), "model_id": model_id(job, saved) if can_chat else None}
                for saved, path in self.checkpoints(job).items()
            ],
            "run_folder": str(run.folder),
            "error": job.error,
        }

    def _owner_path(self, owner: str) -> Path:
        return self._settings.data_dir / "locks" / owner
