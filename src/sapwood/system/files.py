"""Reading and writing files: text in common encodings, atomic writes, locks, and CSV for spreadsheets."""

import codecs
import csv
import fcntl
import io
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from sapwood.core.errors import InputError

MAX_TEXT_BYTES = 8_000_000
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


def read_text(
    path: Path, encoding: str = "utf-8", advice: str = "Save it as UTF-8.", max_bytes: int = MAX_TEXT_BYTES
) -> str:
    """Reads a user's text file, and normalises its line ends to `\\n`. A byte-order mark overrides `encoding`."""
    try:
        require_size(path, path.stat().st_size, max_bytes)
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)  # a pipe has no size
        require_size(path, len(raw), max_bytes)
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}") from None
    encoding = marked_encoding(raw) or encoding
    try:
        text = raw.decode(encoding)
    except LookupError:
        raise InputError(f"{path}: unknown encoding {encoding!r}") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not {encoding} text. {advice}") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is not {encoding} text. {advice}")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def marked_encoding(start: bytes) -> str | None:
    """The encoding that a byte-order mark at the start of a file declares."""
    return next((name for mark, name in _BYTE_ORDER_MARKS if start.startswith(mark)), None)


def require_size(path: Path, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise InputError(f"{path} is over the limit of {max_bytes / 1e6:,g} MB for such a file")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names `path` in any `OSError`. A full disk's error names no file, and a temporary file's names the wrong one."""
    try:
        yield
    except OSError as error:
        raise OSError(f"can't write {path}: {error.strerror or error}") from error


def write_atomically(path: Path, content: str | bytes | Path, mode: int = 0o666) -> None:
    """A reader, or a restart after a crash, finds the old content or the new, never a part. A path is copied."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.touch(mode)
            if isinstance(content, Path):
                shutil.copyfile(content, partial)
            else:
                partial.write_bytes(content.encode() if isinstance(content, str) else content)
            flush_to_disk(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def require_writable(folder: Path) -> None:
    """Creates `folder` and checks that it is writable. Call it before long work whose result goes there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"can't write to {folder}: {error.strerror}") from None


def flush_to_disk(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def try_lock(path: Path, shared: bool = False, patience: float = 0.0) -> IO[str] | None:
    """Locks `path`, or returns None if it is still held after `patience` seconds. The OS unlocks it on a crash."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file, deadline = path.open("a"), time.monotonic() + patience
    while True:
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            return file
        except BlockingIOError:
            if time.monotonic() >= deadline:
                file.close()
                return None
            time.sleep(0.05)


_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


def write_table(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Writes `rows` as CSV. The whole file is rewritten, because a later row may add a column."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    cells: list[Sequence[object]] = [columns, *([row.get(name) for name in columns] for row in rows)]
    for line in cells:
        csv.writer(text).writerow(map(_as_text, line))  # csv quotes a CR in a cell only with CRLF line ends
        text.seek(text.tell() - 2)
        text.write("\n")
        text.truncate()
    write_atomically(path, text.getvalue())


def _as_text(cell: object) -> object:
    """Escapes a cell that a spreadsheet would run as a formula, since names and settings are the user's text."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
