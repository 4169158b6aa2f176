"""Tinker's runs and checkpoints on disk. `tinker://RUN/KIND/NAME` is the folder `tinker/RUN/KIND/NAME`."""

import math
import re
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from sapwood.config.model import ModelConfig
from sapwood.core.errors import InputError, NotFoundError
from sapwood.runs.checkpoints import publish
from sapwood.runs.run_folder import Run
from sapwood.runs.saved_model import SavedModel, find_checkpoint
from sapwood.service.engine_thread import ModelSource
from sapwood.system.files import try_lock, write_atomically
from sapwood.system.format_version import FORMAT_VERSION, require_known

SCHEME = "tinker://"
STATE, SAMPLER = "weights", "sampler_weights"
MAX_TTL_SECONDS = 10**10
_NAME = re.compile(r"\w[\w.:+=-]{0,127}", re.ASCII)
_RUN_FILE, _LABEL_FILE = "model.json", "label.json"


class _Stored(BaseModel):
    format_version: int = FORMAT_VERSION
    time: float
    user_metadata: dict[str, str] | None


class RunRecord(_Stored):
    model: dict[str, Any]
    """A config's `model` section."""


class Label(_Stored):
    expires: float | None


@dataclass(frozen=True)
class TinkerPath:
    run: str
    kind: str
    name: str

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise InputError(f"a name has up to 128 letters, digits and `_.:+=-`, which rules out {self.name[:200]!r}")
        if self.kind not in (STATE, SAMPLER):
            raise NotFoundError(f"there is no checkpoint {self}")

    def __str__(self) -> str:
        return f"{SCHEME}{self.run}/{self.kind}/{self.name}"

    @classmethod
    def parse(cls, path: str) -> "TinkerPath":
        if not path.startswith(SCHEME) or len(parts := path.removeprefix(SCHEME).split("/")) != 3:
            raise InputError(f"{path[:200]!r} is not of the form {SCHEME}RUN/{STATE}/NAME")
        return cls(*parts)


class CheckpointStore:
    """Any thread may read the store, but only one at a time may change it."""

    def __init__(self, data_dir: Path) -> None:
        self._root = data_dir / "tinker"

    def _run_folder(self, run: str) -> Path:
        if not (_NAME.fullmatch(run) and (self._root / run / _RUN_FILE).is_file()):
            raise NotFoundError(f"there is no training run {run[:200]!r} in {self._root.parent}")
        return self._root / run

    def folder(self, place: TinkerPath) -> Path:
        return self._run_folder(place.run) / place.kind / place.name

    def add_run(self, run: str, model: Mapping[str, Any], user_metadata: Mapping[str, Any] | None) -> None:
        if not _NAME.fullmatch(run) or (self._root / run).exists():
            raise InputError(f"a new model can't have the id {run[:200]!r}")
        metadata = user_metadata and {key: str(value) for key, value in user_metadata.items()}
        record = RunRecord(time=time.time(), user_metadata=metadata or None, model=dict(model))
        write_atomically(self._root / run / _RUN_FILE, record.model_dump_json(indent=2))

    def run(self, run: str) -> RunRecord:
        return _read(RunRecord, self._run_folder(run) / _RUN_FILE)

    def runs(self) -> dict[str, RunRecord]:
        """Newest first, leaving out any that can't be read."""
        found = {}
        for folder in self._root.glob("[!.]*"):
            with suppress(InputError):
                found[folder.name] = self.run(folder.name)
        return dict(sorted(found.items(), key=lambda pair: -pair[1].time))

    def label(self, place: TinkerPath) -> Label:
        if (file := self.folder(place) / _LABEL_FILE).is_file() and not _has_expired(label := _read(Label, file)):
            return label
        raise NotFoundError(f"there is no checkpoint {place}. It was never saved, was deleted, or has expired.")

    def checkpoints(self, run: str) -> dict[TinkerPath, Label]:
        """Newest first, leaving out any that can't be read."""
        found = {}
        for folder in self._run_folder(run).glob("*/[!.]*"):
            with suppress(InputError):
                place = TinkerPath(run, folder.parent.name, folder.name)
                found[place] = self.label(place)
        return dict(sorted(found.items(), key=lambda pair: -pair[1].time))

    def source(self, place: TinkerPath) -> ModelSource:
        """A source pinned to the checkpoint as it is now. It never loads a later one saved under the same name."""
        saved = self.label(place).time
        return ModelSource(self.run(place.run).model["name"], (place, saved), partial(self.open, place, saved))

    def open(self, place: TinkerPath, saved: float | None = None) -> SavedModel:
        if saved not in (None, self.label(place).time):
            raise InputError(f"{place} has been overwritten since this client was made. Make a new one.")
        config = ModelConfig.parse(self.run(place.run).model)
        return SavedModel(Run(self._run_folder(place.run)), find_checkpoint(self.folder(place)), config)

    def save(self, place: TinkerPath, step: int, write: Callable[[Path], None], label: Label, overwrite: bool) -> None:
        if not overwrite and place in self.checkpoints(place.run):
            raise InputError(f"{place} already exists. Choose another name, or pass overwrite=True.")
        whole = self.folder(place).with_name(f".whole-{place.name}")
        with try_lock(self._root / ".lock", shared=True, patience=math.inf) or nullcontext():
            publish(whole, step, write, {_LABEL_FILE: label.model_dump_json(indent=2)})
            _put_in_place(whole)

    def set_ttl(self, place: TinkerPath, seconds: int | None) -> None:
        label = self.label(place).model_copy(update={"expires": expiry(seconds)})
        write_atomically(self.folder(place) / _LABEL_FILE, label.model_dump_json(indent=2))

    def delete(self, place: TinkerPath) -> None:
        if not self.folder(place).exists():
            raise NotFoundError(f"there is no checkpoint {place}")
        _remove(self.folder(place))

    def delete_run(self, run: str) -> None:
        _remove(self._run_folder(run))

    def tidy(self) -> None:
        """Cleans up after crashed saves, and deletes expired checkpoints. Skipped while another service is saving."""
        if self._root.is_dir() and (lock := try_lock(self._root / ".lock")):
            with lock:
                self._tidy()

    def _tidy(self) -> None:
        for pattern in (".removed-*", "*/*/.removed-*", "*/*/.partial-*"):
            for folder in list(self._root.glob(pattern)):
                shutil.rmtree(folder, ignore_errors=True)
        for whole in list(self._root.glob("*/*/.whole-*")):
            _put_in_place(whole)
        for file in list(self._root.glob(f"*/*/*/{_LABEL_FILE}")):
            with suppress(InputError):
                if _has_expired(_read(Label, file)):
                    _remove(file.parent)


def expiry(ttl_seconds: int | None) -> float | None:
    if ttl_seconds is not None and not 0 < ttl_seconds <= MAX_TTL_SECONDS:
        raise InputError(f"ttl_seconds must be from 1 to {MAX_TTL_SECONDS}, or None to keep it")
    return ttl_seconds and time.time() + ttl_seconds


def _has_expired(label: Label) -> bool:
    return label.expires is not None and label.expires <= time.time()


def _put_in_place(whole: Path) -> None:
    target = whole.with_name(whole.name.removeprefix(".whole-"))
    old = _set_aside(target) if target.exists() else None
    whole.rename(target)
    if old:
        shutil.rmtree(old, ignore_errors=True)


def _set_aside(folder: Path) -> Path:
    return folder.rename(folder.with_name(f".removed-{time.time_ns()}"))


def _remove(folder: Path) -> None:
    shutil.rmtree(_set_aside(folder))


Stored = TypeVar("Stored", bound=_Stored)


def _read(kind: type[Stored], file: Path) -> Stored:
    try:
        stored = kind.model_validate_json(file.read_bytes())
    except (OSError, ValidationError):
        raise InputError(f"{file} is damaged, or was written by a newer Sapwood") from None
    require_known(stored.format_version, file)
    return stored
