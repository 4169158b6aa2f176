"""Checkpoints are written atomically, and are checked against their `metadata.json` before use."""

import fcntl
import hashlib
import json
import logging
import shutil
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from sapwood.config.sections import CheckpointConfig
from sapwood.core.errors import InputError, SapwoodError
from sapwood.core.protocols import Learner
from sapwood.runs.run_folder import Run
from sapwood.system.files import flush_to_disk
from sapwood.system.format_version import current_fields, with_version
from sapwood.system.watchdog import saving_if_stuck


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int | None
    """From the metadata, whatever the folder is called. None if that can't be read."""
    damage: str | None


def publish(folder: Path, step: int, write: Callable[[Path], None], notes: Mapping[str, str] | None = None) -> None:
    """Writes to a scratch folder, and renames that. `notes` are files that may change later, and have no checksum."""
    for left in folder.parent.glob(".partial*"):
        shutil.rmtree(left, ignore_errors=True)
    scratch = folder.with_name(f".partial-{time.time_ns()}")  # unique, as NFS clients cache name lookups
    try:
        scratch.mkdir(parents=True)
        write(scratch)
        seal(scratch, step)
        for name, text in (notes or {}).items():
            (scratch / name).write_text(text, "utf-8")
        for path in (*scratch.iterdir(), scratch):
            flush_to_disk(path)
        scratch.rename(folder)
        flush_to_disk(folder.parent)
    except OSError as error:
        raise SapwoodError(f"can't save {folder}: {error}. Earlier checkpoints are intact.") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def seal(folder: Path, step: int) -> None:
    checksums = _checksums(folder, sorted(path.name for path in folder.iterdir()))
    metadata = with_version({"global_step": step, "checksums": checksums})
    (folder / "metadata.json").write_text(json.dumps(metadata, indent=2) + "\n")


def examine(folder: Path) -> Checkpoint:
    try:
        metadata = current_fields(json.loads((folder / "metadata.json").read_bytes()), folder)
        checksums, step = dict(metadata["checksums"]), int(metadata["global_step"])
    except InputError:  # the format is from a newer version, which is not damage
        raise
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return Checkpoint(folder, None, "metadata.json is missing or unreadable")
    for name, found in _checksums(folder, list(checksums)).items():
        if found is None or found != checksums[name]:
            return Checkpoint(folder, step, f"{name} is missing or doesn't match its checksum")
    return Checkpoint(folder, step, None)


def step_of(folder: Path) -> int | None:
    """The step in a checkpoint's metadata, with no check of its other files."""
    try:
        return int(json.loads((folder / "metadata.json").read_bytes())["global_step"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def all_checkpoints(checkpoints_folder: Path) -> list[Path]:
    """In order of step, unverified. Those already renamed to `damaged_*` are left out."""
    folders = (path for path in sorted(checkpoints_folder.glob("[!.]*")) if path.is_dir())
    return sorted((path for path in folders if not path.name.startswith("damaged_")), key=lambda x: step_of(x) or 0)


class PruneGuard:
    """A reader's shared lock, which keeps a running trainer from pruning a checkpoint until `release` or collection."""

    def __init__(self, folder: Path | None) -> None:
        exits = ExitStack()
        self.release = weakref.finalize(self, exits.close)
        with suppress(OSError):  # the checkpoint is gone or damaged, which `examine` reports
            if folder:
                fcntl.flock(exits.enter_context((folder / "metadata.json").open("rb")), fcntl.LOCK_SH)


def _prune(folder: Path) -> None:
    """Deletes a checkpoint, unless a `PruneGuard` holds it. The next save tries again."""
    with ExitStack() as exits:
        try:
            fcntl.flock(exits.enter_context((folder / "metadata.json").open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if isinstance(error, BlockingIOError):
                return
        aside = folder.rename(folder.with_name(".partial"))  # so that a kill can't leave a half-deleted checkpoint
    shutil.rmtree(aside)


def _checksums(folder: Path, names: Sequence[str]) -> dict[str, str | None]:
    """In threads, since a large model's shards come to hundreds of GB. A missing file has None."""
    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(_checksum, (folder / name for name in names)), strict=True))


def _checksum(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


log = logging.getLogger(__name__)


class CheckpointManager:
    def __init__(self, config: CheckpointConfig, run: Run, warm_steps: int = 0) -> None:
        self._config, self._warm_steps = config, warm_steps
        self._run = run
        self._folder = run.checkpoints_folder

    def path(self, step: int) -> Path:
        return self._run.checkpoint_path(step)

    def steps(self) -> list[int]:
        return self._run.checkpoint_steps()

    def is_due(self, step: int, last: bool) -> bool:
        every = self._config.every_steps
        return last or bool(every and step % every == 0) or step in self._best([*self.steps(), step])

    def _best(self, steps: Sequence[int]) -> set[int]:
        """With `keep_best`, the step of highest held-out reward in each period whose scores can be compared."""
        if not self._config.keep_best:
            return set()
        known = self._run.provenance()
        rows = {row["global_step"]: row["reward_mean"] for row in self._run.evaluations()}
        scores = {step: score for step in steps if step and (score := rows.get(step)) is not None}
        periods = groupby(sorted(scores), lambda step: known.period_of(step, evaluation=True))
        return {max(period, key=scores.__getitem__) for _, period in periods}

    def save(self, learner: Learner[Any], step: int, prune: bool = True) -> None:
        """Saves, and only then prunes old checkpoints. Step 0 is the starting model, which needs neither."""
        if step == 0 or self.path(step).exists():
            return
        self.publish(learner, step)
        kept = {0, self._warm_steps, *self._best(self.steps()), *self.steps()[-self._config.keep_last :]}
        for old in set(self.steps()) - kept if prune else ():
            _prune(self.path(old))

    def publish(self, learner: Learner[Any], step: int) -> None:
        publish(self.path(step), step, learner.save)

    @contextmanager
    def saving_on_failure(self, learner: Learner[Any], step: int, prune: bool = True) -> Iterator[None]:
        """Wraps work that doesn't change the weights of `step`, and saves them if it fails or is cancelled."""
        save = partial(self.save, learner, step, prune)
        try:
            with saving_if_stuck(save):
                yield
        except BaseException:
            save()
            raise

    def newest_whole_step(self) -> int:
        """The step of the newest intact checkpoint, or 0 if there is none."""
        return next((step for step in reversed(self.steps()) if self.is_whole(step)), 0)

    def is_whole(self, step: int) -> bool:
        """A damaged checkpoint is reported and renamed, never deleted."""
        if not self.path(step).exists():
            return False
        found = examine(self.path(step))
        if found.damage is None and found.step == step:
            return True
        aside = self.path(step).rename(self._folder / f"damaged_step_{step:06d}_{time.time_ns()}")
        damage = found.damage or f"metadata.json is that of step {found.step}"
        log.warning("The checkpoint of step %d is damaged: %s. It is set aside as %s.", step, damage, aside)
        return False
