"""`TaskFile`: the tasks made from a data set's rows, kept out of memory."""

import hashlib
import json
import marshal
import pickle
import threading
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from tempfile import SpooledTemporaryFile, gettempdir
from typing import Any, overload

from sapwood.core.errors import SapwoodError
from sapwood.text.data.row import Row
from sapwood.text.envs.env import Task

_BLOCK_TASKS = 64
_MEMORY_BYTES = 2**25
_MARSHAL_VERSION = 2
"""The last whose bytes depend only on the values, and not on which objects are shared."""
_MARSHALLED, _PICKLED = b"m", b"p"


class TaskFile(Sequence[Task]):
    """Stores tasks in blocks, which past 32 MB move to an unnamed temporary file. As objects they would take ten times
    the size of their rows.
    """

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._file = SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115 (it is closed when this is collected)
        weakref.finalize(self, self._file.close)
        self._lock, self._offsets, self._count = threading.Lock(), array("Q", [0]), 0
        self._last_read = -1, list[Any]()
        self.digest = hashlib.sha256()
        """Of all the tasks, and the same in every process."""
        fields = ((task.prompt, task.answer, task.system, dict(task.row), task.held_out) for task in tasks)
        while block := list(islice(fields, _BLOCK_TASKS)):
            self._append(block)

    def _append(self, block: list[Any]) -> None:
        try:
            self.digest.update(data := _MARSHALLED + marshal.dumps(block, _MARSHAL_VERSION))
        except ValueError:  # a date or a decimal
            self.digest.update(json.dumps(block, default=stable_text, skipkeys=True).encode())
            data = _PICKLED + pickle.dumps(block)
        try:
            self._offsets.append(self._offsets[-1] + self._file.write(data))
            self._file.flush()
        except OSError as error:
            raise SapwoodError(f"can't keep the tasks in {gettempdir()}: {error.strerror}. Set TMPDIR.") from None
        self._count += len(block)

    def _block(self, number: int) -> list[Any]:
        with self._lock:
            if number != self._last_read[0]:
                self._file.seek(start := self._offsets[number])
                kind, data = self._file.read(1), self._file.read(self._offsets[number + 1] - start - 1)
                self._last_read = number, marshal.loads(data) if kind == _MARSHALLED else pickle.loads(data)
            return self._last_read[1]

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice) -> list[Task]: ...
    def __getitem__(self, index: int | slice) -> Task | list[Task]:
        if isinstance(index, slice):
            return [self[i] for i in range(self._count)[index]]
        number, place = divmod(range(self._count)[index], _BLOCK_TASKS)
        return _task(self._block(number)[place])

    def __iter__(self) -> Iterator[Task]:
        return map(_task, chain.from_iterable(map(self._block, range(len(self._offsets) - 1))))

    def __reduce__(self) -> tuple[Any, ...]:
        return TaskFile, (list(self),)


def stable_text(value: object) -> str:
    """Text for a value that JSON can't encode. It must be the same in every process."""
    if isinstance(value, set | frozenset):
        return repr(sorted(map(repr, value)))
    return type(value).__name__ if " at 0x" in str(value) else str(value)


def _task(fields: tuple[Any, ...]) -> Task:
    prompt, answer, system, row, held_out = fields
    return Task(prompt, answer, system, Row(row), held_out)
