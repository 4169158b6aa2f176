"""`trained_tasks.jsonl`: hashes of the tasks that each step trained on, so that no later score includes them."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from sapwood.system.files import write_atomically, writing


class TrainedTasks:
    """A line is a step, and then its hashes. Step 0 has what the starting weights had been trained on."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def add(self, step: int, hashes: Iterable[int]) -> None:
        if found := sorted(set(hashes)):
            with writing(self._path), self._path.open("a") as file:
                file.write(json.dumps([step, *found]) + "\n")

    def until(self, step: int) -> set[int]:
        return {found for line in self._lines(step) for found in json.loads(line)[1:]}

    def forget_after(self, step: int) -> None:
        if self._path.exists():
            write_atomically(self._path, "".join(self._lines(step)))

    def _lines(self, last_step: int) -> Iterator[str]:
        if self._path.exists():
            with self._path.open() as file:
                yield from (x for x in file if x.endswith("]\n") and int(x[1:].partition(",")[0]) <= last_step)
