"""Which runs the dashboard shows: those under a folder, or a service's jobs."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sapwood.runs.run_folder import Run
from sapwood.service.job_queue import JobQueue

MAX_DEPTH = 3


@dataclass(frozen=True)
class Entry:
    id: str
    run: Run
    status: str | None = None
    """A job's. Otherwise the folder tells."""
    error: str | None = None


def runs_under(folder: Path) -> list[Entry]:
    """`folder` may itself be a run."""

    def search(place: Path, depth: int) -> Iterator[Path]:
        with suppress(OSError):
            if Run(place).exists():
                yield place
            elif depth:
                for inner in sorted(place.glob("[!.]*/")):
                    yield from search(inner, depth - 1)

    found = search(folder, MAX_DEPTH)
    return [Entry(path.name if path == folder else path.relative_to(folder).as_posix(), Run(path)) for path in found]


def runs_of(jobs: JobQueue) -> list[Entry]:
    return [Entry(job.id, jobs.run(job), jobs.status(job), job.error) for job in jobs.store.newest()]
