"""How large and how deep a config or a row may be. docs/reference/limits.md lists every limit."""

from collections.abc import Mapping
from typing import Any

from sapwood.core.errors import InputError

MAX_DEPTH = 64
_VALUE_SIZE = 8
"""What a value counts for besides its text, so that a great many small ones are large too."""


def check_size(value: Any, max_size: int, what: str) -> None:
    """It stops at the limit, so it is quick on data that repeats or holds itself, as YAML's aliases can make it."""
    size, stack = 0, [(value, 0)]
    while stack:
        value, depth = stack.pop()
        if isinstance(value, str | bytes):
            size += len(value)
        elif isinstance(value, Mapping | list | tuple):
            if depth >= MAX_DEPTH:
                raise InputError(too_deep(what))
            parts = [*value, *value.values()] if isinstance(value, Mapping) else value
            size += _VALUE_SIZE * len(parts)
            stack.extend((part, depth + 1) for part in parts if size <= max_size)
        if size > max_size:
            raise InputError(f"{what} is over the limit of {max_size:,} characters")


def too_deep(what: str) -> str:
    return f"{what} is nested more than {MAX_DEPTH} levels deep"
