"""How large and how deep a config or a row may be. docs/reference/limits.md lists every limit."""

from collections.abc import Mapping
from typing import Any

from sapwood.core.errors import InputError

MAX_DEPTH = 64
_VALUE_SIZE = 8
"""The size charged for each value besides its text, so that very many small values also reach the limit."""


def check_size(value: Any, max_size: int, what: str) -> None:
    """Raises if `value` is too large or deep. It stops at the limit, so repeated or cyclic YAML aliases are cheap."""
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
