"""`ProcessTree`: a child process and all that it has started, measured and killed together."""

from collections.abc import Callable
from contextlib import suppress

import psutil


class ProcessTree:
    """It remembers each descendant that it has seen, since one whose parent exits can't be found again."""

    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)
        self._members = {self._root}

    def memory_over(self, limit: float) -> int | None:
        """The bytes in use, if they are over `limit`. Mapped files, such as weights, and GPU memory don't count."""
        self._refresh()
        if (used := self._total(_resident)) > limit and psutil.LINUX:
            used = self._total(_proportional)  # much slower to read, and only Linux has it
        return used if used > limit else None

    def kill(self) -> None:
        self._refresh()
        for process in self._members:
            with suppress(psutil.Error):
                process.kill()

    def _refresh(self) -> None:
        with suppress(psutil.Error):
            self._members.update(self._root.children(recursive=True))
        self._members = {process for process in self._members if process.is_running()}

    def _total(self, measure: Callable[[psutil.Process], int]) -> int:
        total = 0
        for process in self._members:
            with suppress(psutil.Error):
                total += measure(process)
        return total


def _resident(process: psutil.Process) -> int:
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)  # only Linux reports the part that is mapped files


def _proportional(process: psutil.Process) -> int:
    """A forked process shares pages with its parent, and each counts only its part of them."""
    return min(_resident(process), process.memory_full_info().pss)
