"""Reads and writes a run folder's small JSON files as dataclasses."""

import json
from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from sapwood.core.errors import InputError
from sapwood.system.files import write_atomically
from sapwood.system.format_version import current_fields, with_version

Record = TypeVar("Record")
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def read_record(path: Path, kind: type[Record]) -> Record | None:
    """None if there is no such file, as in a run of a release that didn't write it."""
    try:
        record: Record = _adapter(kind).validate_python(current_fields(json.loads(path.read_bytes()), path.parent))
    except FileNotFoundError:
        return None
    except InputError:  # the format is from a newer version, which is not damage
        raise
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"{path} is damaged: it is not as Sapwood wrote it") from None
    return record


def write_record(path: Path, record: Any) -> None:
    write_atomically(path, json.dumps(with_version(asdict(record))) + "\n")
