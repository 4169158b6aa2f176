"""The file that holds `env.rows`: JSON Lines, in which a value that JSON lacks is `{"$sapwood": [type, text]}`."""

import base64
import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID

import numpy as np

from sapwood.core.errors import InputError
from sapwood.core.limits import too_deep
from sapwood.system.files import writing

_NAME = re.compile(r"rows-[0-9a-f]{12}(\.arrow)?\.jsonl")
"""It has a hash of the content, so other rows never replace it. `.arrow` marks rows that Arrow padded with nulls."""
_TAG = "$sapwood"
_READERS: dict[str, Callable[[Any], Any]] = {
    "datetime": datetime.fromisoformat,
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "timedelta": lambda microseconds: timedelta(microseconds=microseconds),
    "decimal": Decimal,
    "bytes": base64.b64decode,
    "dict": dict,
}
_AS_THEY_ARE = {str, int, bool, type(None)}


def is_row_file(path: object) -> bool:
    return isinstance(path, str | PurePath) and bool(_NAME.fullmatch(os.path.basename(path)))


def write_row_file(rows: Iterable[Any], folder: Path, is_from_arrow: bool) -> Path:
    encode, digest, number = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode, hashlib.sha256(), 0
    with writing(partial := folder / "rows"), partial.open("wb") as file:
        for number, row in enumerate(rows, start=1):
            line = encode(_stored_row(row, f"env.rows, row {number}")).encode(errors="backslashreplace") + b"\n"
            digest.update(line)
            file.write(line)
    if not number:
        raise InputError("env.rows is empty")
    return partial.rename(folder / f"rows-{digest.hexdigest()[:12]}{'.arrow' * is_from_arrow}.jsonl")


def read_row_file(path: Path) -> Iterator[tuple[dict[str, Any], bytes]]:
    """Yields each row, and the line that it was stored as."""
    tag, plain, tagged = _TAG.encode(), json.JSONDecoder().decode, json.JSONDecoder(object_hook=_restored).decode
    try:
        with path.open("rb") as file:
            for line in file:
                yield {**(tagged if tag in line else plain)(line.decode())}, line
    except OSError as error:
        raise InputError(f"can't read {path}, which holds env.rows: {error.strerror}") from None
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError):
        raise InputError(f"{path}, which holds env.rows, is damaged: it is not as Sapwood wrote it") from None


def _restored(record: dict[str, Any]) -> Any:
    return _READERS[record[_TAG][0]](record[_TAG][1]) if _TAG in record else record


def _stored_row(row: Any, place: str) -> Any:
    if not isinstance(row, Mapping):
        raise InputError(f"{place}: a row must be a dict of its columns, such as {{'prompt': ...}}, not {row!r:.60}")
    stored = {}
    for name, value in row.items():
        try:
            stored[str(name)] = value if type(value) in _AS_THEY_ARE else _stored(value)
        except InputError as error:
            raise InputError(f"{place}, column {name}: {error}") from None
        except RecursionError:
            raise InputError(too_deep(f"{place}: the column {name}")) from None
    return _as_dict(stored)


def _as_dict(stored: dict[Any, Any]) -> Any:
    if _TAG in stored or not all(isinstance(key, str) for key in stored):
        return {_TAG: ["dict", [[_stored_key(key), value] for key, value in stored.items()]]}
    return stored


def _stored_key(key: Any) -> Any:
    if isinstance(key, tuple):
        raise InputError(f"a dict has the key {key!r:.60}. Make it text or a number.")
    return _stored(key)


def _stored(value: Any) -> Any:
    if type(value) in _AS_THEY_ARE:
        return value
    kind = type(value).__module__.partition(".")[0], type(value).__name__
    match value:
        case Mapping():
            return _as_dict({key: _stored(item) for key, item in value.items()})
        case list() | tuple():
            return list(map(_stored, value))
        case float() | np.floating():
            return None if math.isnan(value) else float(str(value))  # str gives a float32 only the digits that it has
        case np.ndarray():
            return list(map(_stored, value)) if value.ndim else _stored(value[()])
        case np.datetime64() | np.timedelta64():
            return _stored(value.astype(f"{value.dtype.char}8[us]").item())
        case np.generic():
            return _stored(value.item())
        case Enum():
            return _stored(value.value)
        case str() | int():
            return value
        case _ if kind in (("pandas", "NAType"), ("pandas", "NaTType")):
            return None
        case datetime():
            return {_TAG: ["datetime", datetime.isoformat(value)]}
        case date() | time():
            return {_TAG: ["date" if isinstance(value, date) else "time", value.isoformat()]}
        case timedelta():
            return {_TAG: ["timedelta", value // timedelta(microseconds=1)]}
        case Decimal():
            return None if value.is_nan() else {_TAG: ["decimal", str(value)]}
        case bytes() | bytearray():
            return {_TAG: ["bytes", base64.b64encode(value).decode()]}
        case _ if isinstance(value, PurePath | UUID) or kind in (("pandas", "Period"), ("pandas", "Interval")):
            return str(value)
        case _ if kind == ("torch", "Tensor"):
            return _stored(value.tolist())
    from sapwood.core.images import image_file  # not at the top: a config is checked without Pillow

    if (content := image_file(value)) is None:
        raise InputError(f"a {kind[1]} can't be kept in the run folder. Make it text, a number, a list or a dict.")
    return _stored(content)
