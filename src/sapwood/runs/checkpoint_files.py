"""A checkpoint's folder: making it appear whole, and checking it against its `metadata.json`."""

import hashlib
import json
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from sapwood.core.errors import InputError, SapwoodError
from sapwood.system.files import flush_to_disk
from sapwood.system.format_version import current_fields, with_version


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
    scratch = folder.with_name(f".partial-{time.time_ns()}")  # on NFS, another machine may cache what a name led to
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
    checksums = {path.name: _checksum(path) for path in sorted(folder.iterdir())}
    metadata = with_version({"global_step": step, "checksums": checksums})
    (folder / "metadata.json").write_text(json.dumps(metadata, indent=2) + "\n")


def examine(folder: Path) -> Checkpoint:
    try:
        metadata = current_fields(json.loads((folder / "metadata.json").read_bytes()), folder)
        checksums, step = dict(metadata["checksums"]), int(metadata["global_step"])
    except InputError:  # it is newer, not damaged
        raise
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return Checkpoint(folder, None, "metadata.json is missing or unreadable")
    for name, checksum in checksums.items():
        if not (folder / name).is_file() or _checksum(folder / name) != checksum:
            return Checkpoint(folder, step, f"{name} is missing or doesn't match its checksum")
    return Checkpoint(folder, step, None)


def examine_all(checkpoints_folder: Path) -> list[Checkpoint]:
    """By step. Those that a resume has already set aside are left out."""
    folders = (path for path in sorted(checkpoints_folder.glob("[!.]*")) if path.is_dir())
    found = (examine(path) for path in folders if not path.name.startswith("damaged_"))
    return sorted(found, key=lambda checkpoint: checkpoint.step or 0)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
