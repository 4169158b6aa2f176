"""The evaluations that a run folder holds, task by task: those of training, and those of `sapwood eval`."""

import hashlib
import json
import re
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from sapwood.runs.conditions import Conditions
from sapwood.runs.metrics import RewardsByTask
from sapwood.runs.run_folder import Run
from sapwood.runs.stored import read_record, write_record


@dataclass(frozen=True)
class OfflineScore:
    row: dict[str, Any]
    scored: RewardsByTask


@dataclass(frozen=True)
class OfflineScores:
    """All that `sapwood eval` has scored under one set of conditions, by step."""

    conditions: Conditions
    steps: dict[int, OfflineScore]


def offline_scores(run: Run) -> list[OfflineScores]:
    """The newest last."""
    paths = sorted(run.offline_folder.glob("[!.]*.json"), key=lambda path: path.stat().st_mtime_ns)
    return [scores for path in paths if (scores := read_record(path, OfflineScores))]


def add_offline_scores(run: Run, new: OfflineScores) -> None:
    """Earlier scores under the same conditions are kept, since their checkpoints may have been pruned."""
    old = read_record(path := run.offline_folder / f"{_short_hash(new.conditions)}.json", OfflineScores)
    write_record(path, OfflineScores(new.conditions, (old.steps if old else {}) | new.steps))


def data_scores_path(run: Run, name: str, conditions: Conditions) -> Path:
    """The CSV of the scores on another file. Other rows or settings get another, even under the same `name`."""
    stem = re.sub(r"[^\w-]+", "_", name).strip("_")[:50]
    return run.folder / "eval" / "data" / f"{stem}-{_short_hash(conditions)[:8]}.csv"


def _short_hash(conditions: Conditions) -> str:
    return hashlib.sha256(json.dumps(asdict(conditions)).encode()).hexdigest()[:16]


def inline_rewards(run: Run, step: int) -> RewardsByTask:
    """Early releases kept these only in the rollout log, which drops its oldest files."""
    if stored := read_record(run.task_rewards_path(step), RewardsByTask):
        return stored
    episodes, rewards = run.rollouts.read(step, "eval"), defaultdict(list)
    for episode in episodes:
        if episode["reward"] is not None:
            rewards[episode["task"]].append(episode["reward"])
    return RewardsByTask({task: fmean(values) for task, values in rewards.items()}, len(episodes))
