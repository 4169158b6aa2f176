"""`Run`: a run folder. One process at a time may write it, and any number may read."""

import csv
import fcntl
import io
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from pydantic_core import from_json

from sapwood.config.loading import map_text
from sapwood.config.row_file import is_row_file
from sapwood.config.saving import config_to_yaml
from sapwood.config.schema import Config
from sapwood.config.upgrade import read_saved_config
from sapwood.core.errors import InputError
from sapwood.core.records import Group
from sapwood.runs.kept_rows import keep_rows
from sapwood.runs.metrics import RewardsByTask
from sapwood.runs.outcomes import outcomes_of
from sapwood.runs.provenance import Provenance
from sapwood.runs.relocation import moved_paths
from sapwood.runs.reports import HeldOutScores, SavedConfig, StepMetrics
from sapwood.runs.rollouts import RolloutLog
from sapwood.runs.stored import read_record, write_record
from sapwood.runs.task_texts import TaskTexts
from sapwood.runs.trained_tasks import TrainedTasks
from sapwood.system.files import try_lock, write_atomically, write_table, writing
from sapwood.system.memory import REUSE_LIMIT_FILE

_FIRST_FILES = ("trained_tasks.jsonl", "provenance.json", "run.json")
_BEFORE_CONFIG = {".lock", *_FIRST_FILES, *(f".{name}.partial" for name in (*_FIRST_FILES, "config.yaml"))}
"""What a run that was killed before it wrote its config can leave behind."""


@dataclass(frozen=True)
class Identity:
    """What `run.json` holds, besides the format version."""

    tasks: str
    """A fingerprint of the tasks and their split."""
    evaluation: str
    """A fingerprint of all the settings that a held-out score depends on."""
    comparable_from: int = 0
    """The first step to be evaluated with those settings."""


class Run:
    def __init__(self, folder: str | Path, rollout_mb: float = 0.0) -> None:
        self.folder = Path(folder)
        self.config_path = self.folder / "config.yaml"
        self.checkpoints_folder = self.folder / "checkpoints"
        self.plot_path = self.folder / "reward.png"
        self.gifs_folder = self.folder / "eval" / "gifs"
        self.offline_folder = self.folder / "eval" / "offline"
        self.task_texts_path = self.folder / "eval" / "latest_replies.json"
        self.status_path = self.folder / "status.json"
        self.trained = TrainedTasks(self.folder / "trained_tasks.jsonl")
        self.rollouts = RolloutLog(self.folder / "rollouts", rollout_mb * 1e6)
        self.sinks: list[Callable[[int, dict[str, float]], None]] = []
        self._lock_path = self.folder / ".lock"
        self._identity_path = self.folder / "run.json"
        self._provenance_path = self.folder / "provenance.json"
        self._metrics_path = self.folder / "metrics.jsonl"
        self._evaluations_path = self.folder / "eval" / "inline_eval.csv"

    def saved_step(self) -> int:
        return max(self.checkpoint_steps(), default=0)

    def _repr_html_(self) -> str | None:
        """What a notebook shows."""
        from sapwood.runs.notebook import run_html

        return run_html(self) if self.exists() else None

    def exists(self) -> bool:
        return self.config_path.is_file() and self._identity_path.is_file()

    def saved_config(self) -> SavedConfig:
        """With the paths of a project that has moved made right."""
        saved = read_saved_config(self.config_path)
        moved = moved_paths(saved, self.folder)
        return cast(SavedConfig, map_text(saved, moved.get) if moved else saved)

    def metrics(self) -> list[StepMetrics]:
        """A line per step. A last line that is still being written is left out."""
        lines = self._metrics_path.read_text().split("\n")[:-1] if self._metrics_path.exists() else []
        return [_parse(line, f"{self._metrics_path}, line {number}") for number, line in enumerate(lines, start=1)]

    def evaluations(self) -> list[HeldOutScores]:
        if not self._evaluations_path.exists():
            return []
        whole_lines = self._evaluations_path.read_bytes().rpartition(b"\n")[0].decode(errors="replace")
        rows, place = csv.DictReader(io.StringIO(whole_lines, newline="")), str(self._evaluations_path)
        parsed = [{key.removeprefix("'"): _parse(cell or "null", place) for key, cell in row.items()} for row in rows]
        return cast(list[HeldOutScores], parsed)

    def comparable_evaluations(self) -> list[HeldOutScores]:
        """The evaluations since the tasks or their scoring last changed."""
        since = self.provenance().latest.evaluated_from
        return [row for row in self.evaluations() if row["global_step"] >= since]

    def checkpoint_path(self, step: int) -> Path:
        return self.checkpoints_folder / f"step_{step:06d}"

    def checkpoint_steps(self) -> list[int]:
        """The steps that have a checkpoint, oldest first, including damaged ones."""
        names = (re.fullmatch(r"step_(\d{6,})", path.name) for path in self.checkpoints_folder.glob("step_*"))
        return sorted(int(name[1]) for name in names if name)

    def task_rewards_path(self, step: int) -> Path:
        return self.folder / "eval" / "tasks" / f"step_{step:06d}.json"

    def gif_path(self, step: int, number: int) -> Path:
        return self.gifs_folder / f"step_{step:06d}_{number}.gif"

    def gifs(self) -> dict[int, list[int]]:
        """The GIF numbers of each step. They count the recorded episodes of that step's evaluation."""
        names = (re.fullmatch(r"step_(\d+)_(\d+)", path.stem) for path in self.gifs_folder.glob("*.gif"))
        found: dict[int, list[int]] = {}
        for step, number in sorted((int(name[1]), int(name[2])) for name in names if name):
            found.setdefault(step, []).append(number)
        return found

    def changed_at(self) -> tuple[int, ...]:
        """The newest mtime (ns) of all that a run's account is read from, followed by the sizes."""
        files = (self.config_path, self._provenance_path, self.status_path, self._metrics_path, self._evaluations_path)
        found = [path.stat() for path in (*files, self.offline_folder, self.checkpoints_folder) if path.exists()]
        return max(each.st_mtime_ns for each in found), *(each.st_size for each in found)

    def is_being_written(self) -> bool:
        try:
            with self._lock_path.open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def identity(self) -> Identity:
        """Reads `run.json`. Also used to check that the folder is a run, since it raises otherwise."""
        if not self.exists():
            raise InputError(f"{self.folder} is not a run folder: it needs both config.yaml and run.json")
        return cast(Identity, read_record(self._identity_path, Identity))

    def provenance(self) -> Provenance:
        identity, stored = self.identity(), read_record(self._provenance_path, Provenance)
        return stored or Provenance.of_early_release(identity.evaluation, identity.comparable_from)

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            lock = try_lock(self._lock_path, patience=0.5)  # a reader holds the lock for an instant
        except OSError as error:
            raise InputError(f"can't write to {self.folder}: {error.strerror}") from None
        if lock is None:
            raise InputError(f"another process is writing the run {self.folder}")
        with lock:
            yield

    @contextmanager
    def created(self, config: Config, tasks: str, provenance: Provenance, inherited: Set[int]) -> Iterator[None]:
        """Locks a new run. If it fails before its first step, it is removed, so that the command can be run again."""
        existed = self.folder.exists()
        if not self._lock_path.exists():
            self.require_empty()  # first without the lock, whose file doesn't belong in someone else's folder
        with self.locked():
            self.require_empty()
            try:
                self.trained.forget_after(-1)
                self.trained.add(0, inherited)
                self._write_config(config_to_yaml(keep_rows(config)), tasks, provenance)
                yield
            except Exception:
                if not self._metrics_path.exists():
                    self._remove(keep_folder=existed)
                raise

    def require_empty(self) -> None:
        if self.exists():
            raise InputError(
                f"{self.folder} already holds a run. Continue it with `sapwood resume {self.folder}`, or choose "
                "another output_dir."
            )
        names = {path.name for path in self.folder.iterdir()} if self.folder.is_dir() else set()
        if any(not name.startswith(".rows-") for name in names - _BEFORE_CONFIG):  # an unfinished copy of env.rows
            raise InputError(f"{self.folder} is not empty. Choose another output_dir.")

    def _remove(self, keep_folder: bool) -> None:
        rows = [path.name for path in self.folder.iterdir() if is_row_file(path)]
        for name in ("config.yaml", REUSE_LIMIT_FILE, self.status_path.name, *_BEFORE_CONFIG, *rows):
            (self.folder / name).unlink(missing_ok=True)
        for name in ("eval", "rollouts", "checkpoints", "tensorboard", "wandb"):
            shutil.rmtree(self.folder / name, ignore_errors=True)
        if not keep_folder and not any(self.folder.iterdir()):
            self.folder.rmdir()

    @contextmanager
    def reconfigured(self, config: Config, tasks: str, provenance: Provenance) -> Iterator[None]:
        """Stores a config with its overrides. If it fails before it has logged anything, the old one is put back."""
        previous = self.config_path.read_text("utf-8"), self.identity().tasks, self.provenance()
        logged = len(self.metrics()), len(self.evaluations())
        self._write_config(config_to_yaml(config), tasks, provenance)
        try:
            yield
        except Exception:
            if (len(self.metrics()), len(self.evaluations())) == logged:
                self._write_config(*previous)
            raise

    def _write_config(self, config: str, tasks: str, provenance: Provenance) -> None:
        latest = provenance.latest
        write_record(self._provenance_path, provenance)
        write_record(self._identity_path, Identity(tasks, latest.conditions.digest, latest.evaluated_from))
        write_atomically(self.config_path, config)

    def record_step(self, step: int, metrics: StepMetrics, groups: Sequence[Group]) -> None:
        with writing(self._metrics_path), self._metrics_path.open("a") as file:
            file.write(json.dumps(metrics, allow_nan=False) + "\n")
            file.flush()
            os.fsync(file.fileno())
        self.rollouts.write(step, "train", groups)
        self._copy_to_sinks(step, "train/", metrics)

    def record_evaluation(self, step: int, row: HeldOutScores, groups: Sequence[Group]) -> None:
        self.rollouts.write(step, "eval", groups)
        write_record(self.task_rewards_path(step), RewardsByTask.of(groups))
        if self.rollouts.is_on:  # otherwise the user wants no text kept
            write_record(self.task_texts_path, TaskTexts.of(step, outcomes_of(groups)))
        self.record_gifs(step, groups, self.gifs_folder)
        write_table(self._evaluations_path, [*self.evaluations(), row])
        self._copy_to_sinks(step, "eval/", row)

    def record_gifs(self, step: int, groups: Sequence[Group], folder: Path) -> None:
        for number, gif in enumerate(episode.gif for group in groups for episode in group if episode.gif):
            write_atomically(folder / self.gif_path(step, number).name, gif)

    def forget_after(self, step: int) -> None:
        """Drops what was logged after a checkpoint, since those steps will be taken again."""
        if self._metrics_path.exists():
            kept = (json.dumps(line) + "\n" for line in self.metrics() if line["step"] <= step)
            write_atomically(self._metrics_path, "".join(kept))
        if self._evaluations_path.exists():
            write_table(self._evaluations_path, [row for row in self.evaluations() if row["global_step"] <= step])
        self.rollouts.forget_after(step)
        self.trained.forget_after(max(step, 0))

    def _copy_to_sinks(self, step: int, prefix: str, row: Mapping[str, Any]) -> None:
        values = {prefix + name: x for name, x in row.items() if x is not None and name not in ("step", "global_step")}
        for sink in self.sinks:
            sink(step, values)


def _parse(text: str, place: str) -> Any:
    try:
        return from_json(text)  # several times as fast as json.loads, and lines share their keys
    except ValueError as error:
        raise InputError(f"{place} is damaged: {error}") from None
