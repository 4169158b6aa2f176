"""`RowEnv`: what the environments that make a task of each row of `env.path` have in common."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from sapwood.core.errors import InputError
from sapwood.text.data.image_column import ImageColumn
from sapwood.text.data.readers import name_of, read_rows
from sapwood.text.data.row import Columns, Row
from sapwood.text.envs.env import Env, Task


@dataclass(frozen=True)
class RowSource:
    path: str
    encoding: str
    split: str
    needed: Columns


class RowEnv(Env):
    _source: RowSource
    _images: ImageColumn | None

    @abstractmethod
    def _task(self, place: str, row: Row) -> Task:
        """Raises an `InputError` if the row is unusable."""

    def tasks(self) -> list[Task]:
        return list(self.stream_tasks())

    def stream_tasks(self) -> Iterator[Task]:
        source, place = self._source, None
        rows = read_rows(source.path, source.needed, source.encoding, source.split)
        while block := list(islice(rows, 64)):  # a stage at a time is quicker than a row at a time
            try:
                for place, row in block:
                    yield self._task(place, row)
            except InputError as error:
                raise InputError(f"{name_of(source.path)}, {place}: {error}") from None
        if place is None:
            raise InputError(f"{source.path} has no rows")

    @property
    def can_stream(self) -> bool:
        """Not if a subclass has its own `tasks`, nor with images, which rows in memory share where they repeat."""
        return type(self).tasks is RowEnv.tasks and not self._images
