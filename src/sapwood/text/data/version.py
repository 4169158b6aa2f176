"""The `data.version` in force while an environment makes its tasks, wherever in it the data is read."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_current = ContextVar("data_version", default=2)


@contextmanager
def reading_as(version: int) -> Iterator[None]:
    token = _current.set(version)
    try:
        yield
    finally:
        _current.reset(token)


def is_version_1() -> bool:
    """A run that began with version 1 must get the very same tasks again, even those that were misread."""
    return _current.get() == 1
