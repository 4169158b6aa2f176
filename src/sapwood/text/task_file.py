"""`TaskFile`: a sequence of tasks that is kept out of memory."""

import pickle
import threading
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, starmap
from tempfile import SpooledTemporaryFile, gettempdir
from typing import Any, overload

from sapwood.core.errors import SapwoodError
from sapwood.text.envs.env import Task

_BLOCK_TASKS = 64
_MEMORY_BYTES = 2**25


class TaskFile(Sequence[Task]):
    """Pickles tasks in blocks, and past 32 MB moves them to an unnamed temporary file.

    As objects they would take ten times the size of their rows.
    """

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._file = SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115 (it is closed when this is collected)
        weakref.finalize(self, self._file.close)
        self._lock, self._offsets = threading.Lock(), array("Q")
        self._count, self._last = 0, (-1, list[Any]())
        remaining = iter(tasks)
        while block := list(islice(remaining, _BLOCK_TASKS)):
            self._count += len(block)
            self._offsets.append(self._file.tell())
            try:
                self._file.write(pickle.dumps([(x.prompt, x.answer, x.system, x.row, x.held_out) for x in block]))
                self._file.flush()
            except OSError as error:
                raise SapwoodError(f"can't keep the tasks in {gettempdir()}: {error.strerror}. Set TMPDIR.") from None

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice) -> list[Task]: ...
    def __getitem__(self, index: int | slice) -> Task | list[Task]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        block, place = divmod(range(len(self))[index], _BLOCK_TASKS)
        return Task(*self._block(self._offsets[block])[place])

    def __iter__(self) -> Iterator[Task]:
        return starmap(Task, chain.from_iterable(map(self._block, self._offsets)))

    def __reduce__(self) -> tuple[Any, ...]:
        return TaskFile, (list(self),)

    def _block(self, offset: int) -> list[tuple[Any, ...]]:
        with self._lock:
            if offset != self._last[0]:
                self._file.seek(offset)
                self._last = offset, pickle.load(self._file)
            return self._last[1]
