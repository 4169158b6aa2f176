"""`RowEnv`: what the environments that make a task of each row of `env.path` and `env.test_path` have in common."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TypeVar

from sapwood.config.given_rows import with_test_keys
from sapwood.core.errors import InputError
from sapwood.text.data.csv_reader import COLUMN_ADVICE
from sapwood.text.data.image_column import ImageColumn
from sapwood.text.data.readers import name_of, read_rows
from sapwood.text.data.row import Columns, Row
from sapwood.text.data.sources import HUB_PREFIX, HeldOutSplit, format_of, is_default_split
from sapwood.text.envs.env import Env, Task

Item = TypeVar("Item")


@dataclass(frozen=True)
class RowSource:
    path: str
    encoding: str
    split: str
    needed: Columns

    @property
    def name(self) -> str:
        return self._with_own_keys(name_of(self.path))

    @property
    def short_name(self) -> str:
        """Without its folder, for a note that is stored with the run and goes into reports."""
        name = self.name if self.path.startswith(HUB_PREFIX) else Path(self.name).name
        return name if is_default_split(self.split) else f"{name} ({self.split})"

    def read(self, convert: Callable[[str, Row], Item]) -> Iterator[Item]:
        """Yields `convert(place, row)` for each row. An `InputError` that it raises gets the file and the place."""
        place, rows = None, read_rows(self.path, self.needed, self.encoding, self.split)
        try:
            while block := list(islice(rows, 64)):  # a stage at a time is quicker than a row at a time
                try:
                    for place, row in block:
                        yield convert(place, row)
                except InputError as error:
                    raise InputError(f"{self.name}, {place}: {error}") from None
        except InputError as error:
            error.args = (self._with_own_keys(str(error)),)
            raise
        if place is None:
            raise InputError(f"{self.path} has no rows")

    def _with_own_keys(self, message: str) -> str:
        """The readers' messages name the training file's keys, and advise other templates, which both files share."""
        if not isinstance(self.split, HeldOutSplit):
            return message
        advice = "It needs the same columns as the training rows, so rename its own."
        return with_test_keys(message).replace(COLUMN_ADVICE, advice)


class RowEnv(Env):
    _source: RowSource
    _images: ImageColumn | None
    test_source: RowSource | None = None
    """The rows that are held out, in place of a share of `env.path`."""

    @abstractmethod
    def _task(self, place: str, row: Row) -> Task:
        """Raises an `InputError` if the row is unusable."""

    def _set_test_file(self, path: str | None, split: str | None, encoding: str | None, default_holdout: float) -> None:
        """From the `test_` options. A `split` alone is another split of the training source."""
        own = self._source
        if path is None and split is None:
            if encoding:
                raise InputError("env.test_encoding would be ignored, because there is no env.test_path")
            return
        if self.holdout not in (0, default_holdout):
            raise InputError(
                f"env.holdout would be ignored, because env.{'test_path' if path else 'test_split'} takes the place of "
                "the held-out split. Remove one of them."
            )
        path = own.path if path is None else str(path)
        is_alike = format_of(Path(path)) == format_of(Path(own.path)) and not path.startswith(HUB_PREFIX)
        encoding = encoding or (own.encoding if is_alike else "utf-8")
        self.test_source = RowSource(path, encoding, HeldOutSplit.of(split), own.needed)

    def _set_test_images(self, column: str | None, folder: Path | None, training_folder: Path | None) -> None:
        if folder and not (column and self.test_source):
            raise InputError("env.test_image_folder would be ignored, because it needs env.image and env.test_path")
        self._test_images = self.test_source and ImageColumn.of(
            column, folder or training_folder, self.test_source.path
        )

    def tasks(self) -> list[Task]:
        return list(self.stream_tasks())

    def stream_tasks(self) -> Iterator[Task]:
        yield from self._source.read(self._task)
        if source := self.test_source:
            yield from (replace(task, held_out=True) for task in source.read(self._task_maker(source)))

    def place_in_test_file(self, task: Task) -> str | None:
        """The first row that has the task's split key. None if a subclass has rewritten its tasks."""
        assert self.test_source is not None
        key, make = self.split_key(task), self._task_maker(self.test_source)
        found = self.test_source.read(lambda place, row: place if self.split_key(make(place, row)) == key else None)
        return next(filter(None, found), None)

    def _task_maker(self, test_source: RowSource) -> Callable[[str, Row], Task]:
        """`_task` for the test file's rows, which may have another format and image folder."""
        other = copy(self)
        vars(other).update(_source=test_source, _images=self._test_images)
        return other._task  # noqa: SLF001 (it is a copy of self)

    @property
    def can_stream(self) -> bool:
        """Not if a subclass has its own `tasks`, nor with images, which rows in memory share where they repeat."""
        return type(self).tasks is RowEnv.tasks and not self._images
