"""The one version number of everything that Sapwood stores, and the check that a reader makes of it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sapwood.core.errors import InputError

FORMAT_VERSION = 2
"""Version 2 adds sharded checkpoints. All that version 1 stored is the same in it."""


def with_version(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **fields}


def current_fields(stored: Mapping[str, Any], place: Path) -> dict[str, Any]:
    """The inverse of `with_version`. If a stored field ever changes, this is the place to migrate it."""
    require_known(stored["format_version"], place)
    return {name: value for name, value in stored.items() if name != "format_version"}


def require_known(version: int, place: Path, newest: int = FORMAT_VERSION) -> None:
    if version > newest:
        raise InputError(f"{place} was written by a newer Sapwood. Upgrade to open it.")
