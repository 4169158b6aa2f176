"""A hash of the demonstrations at a path, by which a resumed run notices that they have changed."""

import hashlib
from pathlib import Path

from sapwood.core.errors import InputError

_LISTS_EPISODES = ("meta/info.json", "meta/tasks.*", "meta/episodes*.jsonl", "meta/episodes/*/*.parquet")
_HOLDS_STEPS = ("data/*/*.parquet", "videos/**/*.mp4")


def demonstrations_digest(path: Path) -> bytes:
    """A data set may be terabytes, so only its metadata is read. Its other files count by name and size."""
    try:
        if not path.is_dir():
            return _content_digest(path)
        digest = hashlib.sha256()
        for pattern in (*_LISTS_EPISODES, *_HOLDS_STEPS):
            for file in visible_files(path, pattern):
                mark = _content_digest(file).hex() if pattern in _LISTS_EPISODES else file.stat().st_size
                digest.update(f"{file.relative_to(path).as_posix()} {mark}\n".encode(errors="replace"))
        return digest.digest()
    except OSError as error:
        raise InputError(f"can't read {error.filename or path}: {error.strerror}") from None


def visible_files(folder: Path, pattern: str) -> list[Path]:
    """Sorted, and without the `._NAME` files that macOS adds to archives."""
    return sorted(file for file in folder.glob(pattern) if not file.name.startswith("."))


def _content_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
