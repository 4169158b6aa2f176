"""`StartQueue`: chooses the episode that each free row starts next."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from sapwood.control.envs.task_suite import TaskSuite


class Start(NamedTuple):
    number: int
    """Its place in the order that the starts were given in."""
    task: int
    seed: int


class StartQueue:
    """Hands out starts in order. In a task suite a row keeps to its task if it can, since a new scene takes seconds.

    `window` is how many starts may wait, or None for all. Its limit preserves an endless stream's mix of tasks.
    """

    def __init__(
        self, starts: Iterator[tuple[int, int]], suite: TaskSuite | None, window: int | None, seeds: dict[int, int]
    ) -> None:
        """`seeds` has those of the episodes that rows are already in."""
        self._starts = (Start(number, *start) for number, start in enumerate(starts))
        self._suite, self._window = suite, window
        self._waiting: list[Start] = []
        self._last_seeds = seeds

    def take(self, free_rows: Sequence[int]) -> dict[int, Start]:
        if not free_rows or not (suite := self._suite):
            return dict(zip(free_rows, self._starts, strict=False))
        wanted = None if self._window is None else self._window + len(free_rows) - len(self._waiting)
        self._waiting += islice(self._starts, wanted)
        taken = {}
        for row in filter(self._last_seeds.__contains__, free_rows):
            task = suite.task_of(self._last_seeds[row])
            if same := next((start for start in self._waiting if suite.task_of(start.seed) == task), None):
                self._waiting.remove(same)
                taken[row] = same
        for row in free_rows:
            if row not in taken and self._waiting:
                taken[row] = self._waiting.pop(0)
        self._last_seeds |= {row: start.seed for row, start in taken.items()}
        return taken
