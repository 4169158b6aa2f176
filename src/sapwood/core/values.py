"""`as_text`: how a value from the user's data is written in a prompt, or compared as an answer."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, time, timedelta
from decimal import Decimal
from typing import Any

import numpy as np

from sapwood.core.errors import InputError


def as_text(value: Any) -> str:
    """The value as its writer would type it. A missing one is empty, and a list or an object is JSON."""
    if type(value) is str:
        return value
    if is_chat(value):
        raise InputError("a list of messages can't be written as text. Use it alone, as the whole prompt")
    value = plain(value)
    if isinstance(value, float) and 1e-20 < abs(value) < 1e21:  # Python would write 0.00001 as 1e-05
        return format(Decimal(repr(value)), "f")
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_text_or_json(value: Any) -> str:
    """As `as_text`, except that a list of messages is JSON too. For a table's cell or a program's argument."""
    return json.dumps(plain(value), ensure_ascii=False) if isinstance(value, list | dict) else as_text(value)


def plain(value: Any) -> Any:
    """The value in JSON's types. NaN and NaT are None, and what JSON has no type for is text."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {as_text(key): plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray) and not value.ndim:
        return plain(value[()])
    if isinstance(value, list | tuple | np.ndarray):
        return [plain(item) for item in value]
    if isinstance(value, float | np.floating):
        return None if math.isnan(value) else float(str(value))  # str gives a float32 only the digits that it has
    if isinstance(value, np.datetime64 | np.timedelta64):
        return plain(value.astype(f"{value.dtype.char}8[us]").item())
    return plain(value.item()) if isinstance(value, np.generic) else _written(value)


def is_chat(value: Any) -> bool:
    """Whether this is a list of messages, in OpenAI's form or ShareGPT's."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and (first.keys() >= {"role", "content"} or first.keys() >= {"from", "value"})


def _written(value: Any) -> str | None:
    match value:
        case bytes():
            with suppress(UnicodeDecodeError):
                if "\0" not in (text := value.decode()):
                    return text
            raise InputError(f"a value is {len(value):,} bytes that are not UTF-8 text. An image goes in env.image")
        case Decimal() | datetime() if value != value:  # NaN, or pandas' NaT
            return None
        case Decimal():
            return format(value, "f")
        case datetime() if value.time() == time() and value.tzinfo is None:  # how pandas and Excel store a date
            return value.date().isoformat()
        case timedelta():
            minutes, rest = divmod(abs(value), timedelta(minutes=1))
            seconds = f"{rest.total_seconds():09.6f}".rstrip("0").removesuffix(".")
            return f"{'-' * (value < timedelta())}{minutes // 60}:{minutes % 60:02}:{seconds}"
    return str(value)
