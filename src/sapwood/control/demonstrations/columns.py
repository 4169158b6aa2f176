"""Decides which column of the demonstrations gives each part of an observation, and checks the numbers in it."""

import logging
from collections.abc import Collection, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sapwood.control.envs.spaces import Spaces, short_name
from sapwood.core.errors import InputError, suggest

log = logging.getLogger(__name__)

ACTION = "action"
_KEY = "control.demonstration_columns"


def match_columns(
    path: Path, spaces: Spaces, numeric: Collection[str], frames: Collection[str], chosen: Mapping[str, str]
) -> dict[str, str]:
    """The column for `action`, `state` and each camera: the chosen one, else its namesake, else the last one left."""
    parts = {short_name(part): part for part in spaces.cameras}
    parts |= {part: part for part in (*spaces.observations, ACTION) if part in ("state", ACTION)}

    def candidates(part: str) -> Collection[str]:
        return frames if part in spaces.cameras else numeric

    columns: dict[str, str] = {}
    for name, column in chosen.items():
        if not (part := name if name in parts.values() else parts.get(name)):
            raise InputError(f"{_KEY}: the environment has no part {name}. {suggest(name, parts)}")
        if column not in candidates(part):
            raise InputError(f"{_KEY}: {path} has no column {column} for {name}. {suggest(column, candidates(part))}")
        columns[part] = column
    for name, part in parts.items():
        names = (name, "actions") if part == ACTION else (name,)
        namesakes = [column for column in candidates(part) if short_name(column) in names]
        if part not in columns and len(namesakes) == 1 and namesakes[0] not in columns.values():
            columns[part] = namesakes[0]
    unmatched = [part for part in spaces.cameras if part not in columns]
    spare = [column for column in frames if column not in columns.values()]
    if len(unmatched) == len(spare) == 1:
        columns[unmatched[0]] = spare[0]
        log.warning("%s: the environment's camera %s is read from %s, the only one left.", path, *unmatched, *spare)
    for name, part in parts.items():
        if part not in columns:
            if not (left := [column for column in candidates(part) if column not in columns.values()]):
                kind = "images or video" if part in spaces.cameras else "numbers"
                raise InputError(f"{path} has no column of {kind} left for {part}. The environment has {spaces}.")
            raise InputError(
                f"{path} has no column that is clearly the environment's {part}. Choose from {left} with "
                f"{_KEY}: {{{name}: COLUMN}}."
            )
    return columns


def report_unused(path: Path, names: Collection[str]) -> None:
    if names:
        log.warning("%s: not used, since the environment has no such part: %s.", path, ", ".join(names))


def checked_numbers(path: Path, column: str, part: str, values: NDArray[Any], spaces: Spaces) -> NDArray[np.float32]:
    """`values` has a row for each step of the `state` or `action`, which may be a bare number. Gives [steps, size]."""
    shape = (len(values), spaces.action_size if part == ACTION else spaces.observations[part][0])
    values = values[:, None] if values.ndim == 1 else values
    if values.shape != shape:
        raise InputError(f"{path}: the {part} must have the shape {shape}, and {column} has {values.shape}")
    if values.dtype.kind not in "biuf":
        raise InputError(f"{path}: {column} must hold only finite numbers, not {values.dtype}")
    with np.errstate(over="ignore"):
        values = values.astype(np.float32)
    if (bad := np.flatnonzero(~np.isfinite(values).all(1))).size:
        raise InputError(f"{path}: {column} must hold only finite numbers, and row {bad[0]} is {values[bad[0]]}")
    if part == ACTION and spaces.is_discrete and (values != values.round().clip(spaces.low, spaces.high)).any():
        raise InputError(f"{path}: actions must be whole numbers from {spaces.low} to {spaces.high}")
    return values


def steps_out_of_bounds(actions: NDArray[np.float32], spaces: Spaces) -> int:
    return int((actions != actions.clip(spaces.low, spaces.high).astype(np.float32)).any(1).sum())


def report_clipping(path: Path, clipped: int, steps: int) -> None:
    """Actions in other units, such as degrees, would otherwise be cloned as a constant."""
    if clipped:
        log.warning("%s: %d of %d actions are outside the environment's bounds, and are clipped.", path, clipped, steps)


def episode_rows(numbers: NDArray[Any]) -> list[range]:
    """The rows of each episode, where every change in `numbers` starts a new one."""
    edges = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist(), len(numbers)]
    return [range(first, end) for first, end in pairwise(edges) if end > first]
