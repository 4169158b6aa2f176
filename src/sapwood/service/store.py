"""The job database. Several services may share it; each runs only the jobs that it owns."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

from sapwood.core.errors import InputError
from sapwood.system.format_version import require_known

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
UNFINISHED = ("queued", "running")

MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        """CREATE TABLE jobs (
            id TEXT PRIMARY KEY, created REAL NOT NULL, owner TEXT NOT NULL, run_folder TEXT NOT NULL,
            model TEXT NOT NULL, steps INTEGER NOT NULL, episodes_per_step INTEGER NOT NULL,
            idempotency_key TEXT UNIQUE, request_digest TEXT NOT NULL, trusted INTEGER NOT NULL,
            status TEXT NOT NULL, cancelling INTEGER NOT NULL, error TEXT)""",
        """CREATE TABLE events (
            seq INTEGER PRIMARY KEY AUTOINCREMENT, job_id TEXT NOT NULL REFERENCES jobs, time REAL NOT NULL,
            type TEXT NOT NULL, message TEXT NOT NULL)""",
        "CREATE INDEX events_by_job ON events (job_id, seq)",
    ),
)
"""Entry n takes the schema from version n to n + 1. A released entry is never edited."""
ACTION_POLICY = "action policy"
"""The `model` of a job that trains no language model."""


@dataclass(frozen=True)
class Job:
    id: str
    created: float
    owner: str
    run_folder: str
    """Relative to the data folder, unless it is absolute."""
    model: str
    steps: int
    episodes_per_step: int
    idempotency_key: str | None
    request_digest: str
    trusted: bool
    """Whether it was submitted to an embedded service, so that its config was never checked against `Permissions`."""
    status: Status = "queued"
    cancelling: bool = False
    error: str | None = None

    @property
    def is_finished(self) -> bool:
        return self.status not in UNFINISHED


class _Changes(TypedDict, total=False):
    owner: str
    status: Status
    cancelling: bool
    error: str | None


class Store:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with self._connect() as database:
                database.execute("PRAGMA journal_mode = WAL")
            with self._writing() as database:
                (version,) = database.execute("PRAGMA user_version").fetchone()
                require_known(version, path, len(MIGRATIONS))
                for statement in (statement for migration in MIGRATIONS[version:] for statement in migration):
                    database.execute(statement)
                database.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
        except sqlite3.Error as error:
            raise InputError(f"can't open the job database {path}: {error}") from None

    def add(self, job: Job) -> None:
        fields = asdict(job)
        with self._writing() as database:
            database.execute(f"INSERT INTO jobs ({', '.join(fields)}) VALUES (:{', :'.join(fields)})", fields)
            _log(database, job.id, "queued", "")

    def change(self, job_id: str, event: str, message: str = "", **fields: Unpack[_Changes]) -> None:
        """Updates a job's fields and logs an event, in one transaction."""
        with self._writing() as database:
            for name, value in fields.items():
                database.execute(f"UPDATE jobs SET {name} = ? WHERE id = ?", (value, job_id))
            _log(database, job_id, event, message)

    def get(self, job_id: str) -> Job | None:
        return next(iter(self._select("WHERE id = ?", job_id)), None)

    def with_idempotency_key(self, key: str | None) -> Job | None:
        return next(iter(self._select("WHERE idempotency_key = ?", key)), None)

    def newest(self, limit: int = -1) -> list[Job]:
        return self._select("ORDER BY rowid DESC LIMIT ?", limit)

    def unfinished(self, owner: str) -> list[Job]:
        """The owner's unfinished jobs: running ones first, then queued ones, oldest first."""
        return self._select(f"WHERE owner = ? AND status IN {UNFINISHED} ORDER BY status = 'queued', rowid", owner)

    def events(self, job_id: str, after: int = 0) -> list[dict[str, Any]]:
        query = "SELECT seq, time, type, message FROM events WHERE job_id = ? AND seq > ? ORDER BY seq"
        with self._connect() as database:
            return [dict(row) for row in database.execute(query, (job_id, after))]

    def _select(self, clause: str, *values: object) -> list[Job]:
        columns = ", ".join(Job.__annotations__)  # a newer Sapwood may add one while this one runs
        with self._connect() as database:
            return [Job(**row) for row in database.execute(f"SELECT {columns} FROM jobs {clause}", values)]

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        with closing(sqlite3.connect(self._path, timeout=30, isolation_level=None)) as database:
            database.row_factory = sqlite3.Row
            yield database

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._connect() as database:
            database.execute("PRAGMA synchronous = FULL")  # an accepted job must outlast a power cut
            database.execute("BEGIN IMMEDIATE")
            yield database
            database.execute("COMMIT")


def _log(database: sqlite3.Connection, job_id: str, kind: str, message: str) -> None:
    query = "INSERT INTO events (job_id, time, type, message) VALUES (?, ?, ?, ?)"
    database.execute(query, (job_id, time.time(), kind, message))
