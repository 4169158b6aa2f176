"""Which runs the dashboard lists, and each one's state, findings, settings and curves."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from sapwood.core.errors import InputError
from sapwood.runs.diagnosis import History, diagnose
from sapwood.runs.run_folder import Run
from sapwood.service.job_queue import JobQueue

MAX_DEPTH = 3


@dataclass(frozen=True)
class Entry:
    id: str
    run: Run
    status: str | None = None
    """The job's status, if the run is a job. Otherwise the status is inferred from the run folder."""
    error: str | None = None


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


Json = dict[str, Any]
MAX_POINTS = 400
_DEFAULT_CURVES = ("reward", "kl", "entropy", "length", "reply_tokens", "grad_norm", "logprob_gap")
_NOT_CURVES = ("step", "global_step", "reward_low", "reward_high")


def summary(entry: Entry) -> Json:
    """A run that can't be read is still listed, with the reason."""
    state: Json = {"id": entry.id, "status": entry.status, "error": entry.error, "findings": []}
    if not (run := entry.run).exists():
        return state
    try:
        read = _summary(run.folder, changed := run.changed_at())
    except (InputError, OSError) as error:
        return state | {"status": "unreadable", "error": str(error)}
    own = "running" if run.is_being_written() else "finished" if read["step"] >= read["steps"] else "stopped"
    return state | read | {"status": entry.status or own, "changed": changed[0] / 1e9}


def overview(entry: Entry, every: bool = True) -> Json:
    """A run's summary, curves and config. Without `every`, only the default training curves are included."""
    state = summary(entry)
    if "step" not in state:
        return state
    return state | _details(entry.run.folder, entry.run.changed_at(), every) | {"gifs": entry.run.gifs()}


@lru_cache(maxsize=2)
def _history(folder: Path, changed: tuple[int, ...]) -> History:
    return History.of(Run(folder))


@lru_cache(maxsize=4096)
def _summary(folder: Path, changed: tuple[int, ...]) -> Json:
    try:
        run = _history(folder, changed)
        config, rewards = run.config, run.values("reward")
        return {
            "step": len(run.lines),
            "steps": run.loop["iterations"],
            "env": " ".join(str(config["env"][key]) for key in ("name", "id", "task") if key in config["env"]),
            "model": config.get("policy", config["model"])["name"],
            "is_control": run.is_control,
            "reward": run.mean("reward") if rewards else None,
            "held_out": run.evaluations[-1] if run.evaluations else None,
            "is_judged": run.is_long_enough,
            "findings": list(map(asdict, diagnose(run))),
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder} has a file that is not as Sapwood wrote it: {error!r}") from None


@lru_cache(maxsize=32)
def _details(folder: Path, changed: tuple[int, ...], every: bool) -> Json:
    run = _history(folder, changed)
    speeds = [{"step": line["step"], "speed": _speed(line)} for line in run.lines]
    held_out = _curves(run.evaluations, "global_step", ())
    if "reward_mean" in held_out:
        bounds = _curves(run.evaluations, "global_step", ("reward_low", "reward_high"))
        held_out["reward_mean"] |= {side: bounds[f"reward_{side}"]["y"] for side in ("low", "high") if bounds}
    curves = _curves(run.lines, "step", () if every else _DEFAULT_CURVES) | _curves(speeds, "step", ())
    curves |= {f"eval/{name}": curve for name, curve in held_out.items()}
    return {"curves": curves, "config": dict(_flattened(run.config))}


def _speed(line: Mapping[str, Any]) -> float | None:
    amount, seconds = line.get("tokens_sampled", line.get("env_steps")), line.get("step_seconds")
    return amount / seconds if amount and seconds else None


def _curves(rows: Sequence[Mapping[str, Any]], axis: str, only: Sequence[str]) -> dict[str, Json]:
    """Downsamples to `MAX_POINTS` buckets, each with its mean, min and max, so that no spike is hidden."""
    names = only or [name for name in dict.fromkeys(chain.from_iterable(rows)) if name not in _NOT_CURVES]
    starts = np.arange(0, len(rows), -(-len(rows) // MAX_POINTS) or 1)
    steps = [rows[end - 1][axis] for end in (*starts[1:], len(rows))] if rows else []
    curves = {}
    table = np.array([tuple(map(row.get, names)) for row in rows], float).reshape(len(rows), len(names))
    for name, values in zip(names, table.T, strict=True):
        if np.isnan(values).all():
            continue
        with np.errstate(invalid="ignore"):
            parts = {"y": np.add.reduceat(np.nan_to_num(values), starts) / np.add.reduceat(np.isfinite(values), starts)}
        if len(starts) < len(rows):
            parts |= {"low": np.fmin.reduceat(values, starts), "high": np.fmax.reduceat(values, starts)}
        curves[name] = {"x": steps} | {key: _rounded(part.tolist()) for key, part in parts.items()}
    return curves


def _rounded(values: Sequence[float]) -> list[float | None]:
    return [float(f"{value:.5g}") if math.isfinite(value) else None for value in values]


def _flattened(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in section.items():
        if isinstance(value, Mapping) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
