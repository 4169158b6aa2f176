"""The routes under `/api/rl/jobs`."""

import asyncio
from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, ConfigDict

from sapwood.service.job_queue import JobQueue
from sapwood.service.store import Job
from sapwood.service.submission import Submission

PREFIX = "/api/rl/jobs"
MAX_LOG_BYTES = 1_000_000
MAX_SUBMISSIONS = 4
"""How many are checked at once. Each may take a process, and a thread that the other routes need."""
Position = Annotated[int, Query(ge=0, lt=2**53)]


class Resumption(BaseModel):
    model_config = ConfigDict(extra="forbid")
    task_app_url: str | None = None
    task_app_api_key: str = ""


def job_routes(jobs: JobQueue) -> APIRouter:
    router = APIRouter(prefix=PREFIX, tags=["jobs"])
    found, checking = Depends(jobs.get), asyncio.Semaphore(MAX_SUBMISSIONS)

    @router.post("")
    async def submit_job(
        body: Submission, idempotency_key: Annotated[str | None, Header(max_length=255)] = None
    ) -> Mapping[str, Any]:
        """Queues a job. The same `Idempotency-Key` with the same body gives the same job."""
        async with checking:
            return await run_in_threadpool(lambda: jobs.describe(jobs.submit(body, idempotency_key or None)))

    @router.get("")
    def list_jobs(limit: Position = 100) -> dict[str, Any]:
        """Lists jobs, newest first."""
        return {"jobs": [jobs.describe(job) for job in jobs.store.newest(limit)]}

    @router.get("/{job_id}")
    def get_job(job: Job = found) -> Mapping[str, Any]:
        return jobs.describe(job)

    @router.get("/{job_id}/metrics")
    def get_metrics(job: Job = found) -> dict[str, Any]:
        run = jobs.run(job)
        return {"steps": run.metrics(), "evaluations": run.evaluations()}

    @router.get("/{job_id}/events")
    def get_events(job: Job = found, after: Position = 0) -> dict[str, Any]:
        """The job's events whose `seq` is above `after`."""
        return {"events": jobs.store.events(job.id, after)}

    @router.get("/{job_id}/logs", response_class=PlainTextResponse)
    def get_logs(job: Job = found, offset: Position = 0) -> PlainTextResponse:
        """Up to 1 MB of the job's output, from the byte `offset`."""
        content = jobs.folder(job.id).read_log(offset, MAX_LOG_BYTES)
        return PlainTextResponse(content, headers={"X-Content-Type-Options": "nosniff"})

    @router.post("/{job_id}/cancel")
    def cancel_job(job: Job = found) -> Mapping[str, Any]:
        return jobs.describe(jobs.cancel(job))

    @router.post("/{job_id}/resume")
    def resume_job(job: Job = found, body: Resumption | None = None) -> Mapping[str, Any]:
        """Queues an interrupted, failed or cancelled job again, to continue from its newest checkpoint."""
        body = body or Resumption()
        return jobs.describe(jobs.resume(job, body.task_app_url, body.task_app_api_key))

    return router
