"""How large and how deep a config or a row may be. docs/reference/limits.md lists every limit."""

from collections.abc import Iterable, Mapping
from typing import Any

from sapwood.core.errors import InputError

MAX_DEPTH = 64
MAX_ROW_SIZE = 32_000_000
"""Large enough for an image's data URL."""
_VALUE_SIZE = 8
"""The size charged for each value besides its text, so that very many small values also reach the limit."""
_TEXT, _SEQUENCES, _CONTAINERS = (str, bytes), (list, tuple), (dict, list, tuple, Mapping)


def check_size(value: Any, max_size: int, what: str) -> None:
    """Raises if `value` is too large or deep. It stops at the limit, so repeated or cyclic YAML aliases are cheap."""
    size = 0
    stack: list[tuple[Iterable[Any], int]] = [((value,), 0)]
    while stack:
        parts, depth = stack.pop()
        for part in parts:
            if isinstance(part, _TEXT):
                size += len(part)
            elif isinstance(part, _CONTAINERS):
                if depth >= MAX_DEPTH:
                    raise InputError(too_deep(what))
                inner = part if isinstance(part, _SEQUENCES) else (*part, *part.values())
                if (size := size + _VALUE_SIZE * len(inner)) > max_size:
                    break
                stack.append((inner, depth + 1))
        if size > max_size:
            raise InputError(f"{what} is over the limit of {max_size:,} characters")


def too_deep(what: str) -> str:
    return f"{what} is nested more than {MAX_DEPTH} levels deep"
