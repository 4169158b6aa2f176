"""`Journal`: the predictions so far, in a hidden file beside the output, from which a stopped command goes on."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import IO, Self

from sapwood.core.errors import InputError
from sapwood.system.files import try_lock, writing
from sapwood.system.format_version import with_version
from sapwood.text.data.row import Row


@dataclass(frozen=True)
class Prediction:
    text: str | None
    """None if the row couldn't be answered."""
    probability: float | None = None
    error: str | None = None


class Journal:
    """A header that identifies the model and its prompts, then a line for each row with that row's hash."""

    def __init__(self, path: Path, file: IO[str]) -> None:
        self.path, self._file = path, file
        self.count = 0

    @classmethod
    @contextmanager
    def open(cls, out: Path, weights: Path, settings: str) -> Iterator[Self]:
        """`settings` is whatever else the predictions depend on. A journal that holds no row is removed on leaving."""
        path = out.with_name(f".{out.name}.progress")
        if (file := try_lock(path)) is None:
            raise InputError(f"another predict is writing {out}")
        files = [(each.name, each.stat().st_size, each.stat().st_mtime_ns) for each in weights.glob("*.safetensors")]
        header = with_version({"weights": str(weights), "digest": _digest((sorted(files), settings))})
        with file:
            journal = cls(path, file)
            journal._start(json.dumps(header) + "\n")
            try:
                yield journal
            finally:
                if not journal.count:
                    path.unlink(missing_ok=True)

    def _start(self, header: str) -> None:
        """Drops a last line that a kill or a full disk cut short."""
        with self.path.open("rb") as file:
            found = file.readline()
            size = len(found)
            for line in file:
                if line.endswith(b"\n"):
                    size, self.count = size + len(line), self.count + 1
        if self.count and found != header.encode():
            raise self._mismatch("other weights or settings. If its run has trained on, give the earlier --step")
        self._file.truncate(size if self.count else 0)
        if not self.count:
            self._write(header)

    def add(self, row: Row, prediction: Prediction) -> None:
        self._write(json.dumps([_digest(row), *astuple(prediction)]) + "\n")
        self.count += 1

    def _write(self, line: str) -> None:
        with writing(self.path):
            self._file.write(line)
            self._file.flush()

    def flush_to_disk(self) -> None:
        with writing(self.path):
            os.fsync(self._file.fileno())

    def paired(self, rows: Iterable[tuple[str, Row]]) -> Iterator[tuple[str, Row, Prediction]]:
        """Each prediction with its row, which is checked to be the one that it was made for. It reads no more rows."""
        remaining = iter(rows)
        with self.path.open("rb") as file:
            file.readline()
            for line in file:
                try:
                    digest, text, probability, error = json.loads(line)
                except (ValueError, TypeError):
                    raise InputError(f"{self.path} is damaged. Delete it to start again.") from None
                place, row = next(remaining, ("the end", None))
                if row is None or _digest(row) != digest:
                    raise self._mismatch(f"other rows: the file has changed at {place}")
                yield place, row, Prediction(text, probability, error)

    def discard(self) -> None:
        self.count = 0

    def _mismatch(self, cause: str) -> InputError:
        return InputError(
            f"{self.path} holds {self.count:,} predictions that were made for {cause}. To start again, delete it or "
            "choose another --out."
        )


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
