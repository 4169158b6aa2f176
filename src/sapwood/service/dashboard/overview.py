"""Which runs the dashboard lists, and what it shows of each: its account, settings and curves."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

from sapwood.core.errors import InputError
from sapwood.core.figures import listed, number
from sapwood.runs.account import Account
from sapwood.runs.history import History
from sapwood.runs.reports import StepMetrics
from sapwood.runs.run_folder import Run
from sapwood.service.dashboard.curves import held_out_curves, training_curves
from sapwood.service.dashboard.episodes import Json
from sapwood.service.job_queue import JobQueue
from sapwood.system.secrets import remember_secrets_in, secret_hider

MAX_DEPTH = 3


@dataclass(frozen=True)
class Entry:
    id: str
    run: Run
    job_status: str | None = None
    job_error: str | None = None


def runs_under(folder: Path) -> list[Entry]:
    """The runs up to `MAX_DEPTH` levels below `folder`, which may itself be a run."""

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


class Version(NamedTuple):
    """A cache key for a run as it is now. A run that is killed changes no file, but lets go of its lock."""

    folder: Path
    changed_at: tuple[int, ...]
    is_being_written: bool

    @classmethod
    def of(cls, run: Run) -> Self:
        return cls(run.folder, run.changed_at(), run.is_being_written())


def summary(entry: Entry) -> Json:
    """A run that can't be read is still listed, with the reason."""
    shown: Json = {"id": entry.id, "state": entry.job_status, "error": entry.job_error, "findings": [], "notes": []}
    if not entry.run.exists():
        return shown
    try:
        shown |= _summary(Version.of(entry.run))
    except (InputError, OSError) as error:
        return shown | {"state": "unreadable", "error": str(error)}
    if entry.job_status in ("queued", "running") and shown["state"] not in ("running", "finished"):
        return shown | {"state": entry.job_status, "headline": None, "error": None}  # it is about to be resumed
    return shown | {"error": entry.job_error or shown["error"]}


def overview(entry: Entry, every: bool = True) -> Json:
    """A run's summary, curves and config. Without `every`, only the default training curves are included."""
    if "step" not in (shown := summary(entry)):
        return shown
    return shown | _details(Version.of(entry.run), every) | {"gifs": entry.run.gifs()}


def incomparable(entries: Sequence[Entry]) -> list[str]:
    """Sorts runs into sets whose held-out scores can be compared, and says how each differs from the first."""
    readable = {entry.id: Version.of(entry.run) for entry in entries if "step" in summary(entry)}
    return _incomparable(tuple(readable.items()))


@lru_cache(maxsize=4)
def account_at(version: Version) -> Account:
    return Account.of(Run(version.folder))


@lru_cache(maxsize=4096)
def _summary(version: Version) -> Json:
    try:
        history = (account := account_at(version)).history
        config, env = history.config, history.config["env"]
        played = (line["step"] for line in reversed(history.lines) if _has_episodes(line, history))
        reward = {"text": number(history.mean("reward")), "span": history.span}
        return {
            **account.result(),
            "step": account.step,
            "steps": account.steps,
            "changed": version.changed_at[0] / 1e9,
            "env": " ".join([Path(env["name"]).name, *(str(env[key]) for key in ("id", "task") if key in env)]),
            "model": config.get("policy", config["model"])["name"],
            "is_control": history.is_control,
            "reward": reward if history.values("reward") else None,
            "last_played": {
                "train": next(played, None),
                "eval": history.evaluations[-1]["global_step"] if history.evaluations else None,
            },
            "is_judged": history.is_long_enough,
            "findings": list(map(asdict, account.findings)),
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{version.folder} has a file that is not as Sapwood wrote it: {error!r}") from None


def _has_episodes(line: StepMetrics, history: History) -> bool:
    """A simulator's step may end no episode, and a warm start from the answers samples none."""
    if history.is_control:
        return line["reward"] is not None
    return bool(line["episodes"]) or line["step"] > history.warm_steps


@lru_cache(maxsize=32)
def _details(version: Version, every: bool) -> Json:
    account = account_at(version)
    curves = training_curves(account, every) | held_out_curves(account)
    remember_secrets_in(config := account.history.config)  # a saved config leaves out only the well-known ones
    hide = secret_hider()
    return {"curves": curves, "config": {key: hide(text) for key, text in _flattened(config)}}


@lru_cache(maxsize=32)
def _incomparable(versions: tuple[tuple[str, Version], ...]) -> list[str]:
    accounts = {id: account_at(version) for id, version in versions}
    alike: dict[str, list[str]] = {}
    for id, account in accounts.items():
        alike.setdefault(next(x for x in accounts if not accounts[x].differences(account)), []).append(id)
    return [
        f"From {listed(alike[first])} to {listed(alike[other])}, {listed(differences)} changed."
        for first in list(alike)[:1]
        for other in alike
        if (differences := accounts[first].differences(accounts[other]))
    ]


def _flattened(section: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in section.items():
        if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, Mapping) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
