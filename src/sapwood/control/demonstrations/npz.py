"""Reads demonstrations from an `.npz` file with a row for each step."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sapwood.control.demonstrations.columns import (
    ACTION,
    checked_numbers,
    episode_rows,
    match_columns,
    report_clipping,
    report_unused,
    steps_out_of_bounds,
)
from sapwood.control.envs.driver import Arrays
from sapwood.control.envs.spaces import Spaces, encode_instruction, is_camera
from sapwood.core.errors import InputError


def read_npz(path: Path, spaces: Spaces, chosen: Mapping[str, str]) -> list[Arrays]:
    """Each episode's observations and `action`. A new value in `episode` starts a new episode."""
    arrays, seen = _read_arrays(path), [name for name in spaces.observations if name != "instruction"]
    if "observations" in arrays and len(seen) == 1 and seen[0] not in arrays and "observations" not in chosen.values():
        arrays[seen[0]] = arrays.pop("observations")
    for name in ("episode", *spaces.observations.keys() & {"instruction"}):
        if name not in arrays:
            raise InputError(f"{path} has no array {name}. It has {list(arrays)}.")
    episodes = arrays.pop("episode")
    if not (steps := episodes.size):
        raise InputError(f"{path} holds no steps")
    if episodes.ndim != 1:
        raise InputError(f"{path}: episode must have the shape {(steps,)}, not {episodes.shape}")

    frames = [name for name, array in arrays.items() if array.ndim == 4 or is_camera(name)]
    numeric = [name for name in arrays if name not in (*frames, "instruction")]
    if "actions" in numeric:  # it wins over an `action` beside it
        chosen = {ACTION: "actions", **chosen}
    columns, parts = match_columns(path, spaces, numeric, frames, chosen), {}
    for part, column in columns.items():
        found = arrays[column]
        if found.shape[:1] != (steps,):
            raise InputError(f"{path}: {column} must have {steps} rows, as episode has, and its shape is {found.shape}")
        if not is_camera(part):
            found = checked_numbers(path, column, part, found, spaces)
        elif found.shape != (shape := (steps, *spaces.observations[part])):
            raise InputError(f"{path}: {column} must have the shape {shape}, not {found.shape}")
        elif found.dtype != np.uint8:
            raise InputError(f"{path}: {column} must be uint8, not {found.dtype}")
        parts[part] = found
    if "instruction" in spaces.observations:
        parts["instruction"] = _instructions(path, arrays.pop("instruction"), steps)
    report_unused(path, [name for name in arrays if name not in columns.values()])
    report_clipping(path, steps_out_of_bounds(parts[ACTION], spaces), steps)
    return [{name: part[rows.start : rows.stop] for name, part in parts.items()} for rows in episode_rows(episodes)]


def _instructions(path: Path, found: NDArray[Any], steps: int) -> NDArray[np.uint8]:
    if found.dtype.kind not in "US" or found.shape not in ((), (1,), (steps,)):
        raise InputError(
            f"{path}: instruction must be one string, or one for each of {steps} steps, not {found.dtype} {found.shape}"
        )
    distinct, places = np.unique(np.broadcast_to(found, steps), return_inverse=True)
    try:
        texts = [text.decode() if isinstance(text, bytes) else text for text in distinct.tolist()]
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: instruction is not UTF-8: {error}") from None
    return np.stack(list(map(encode_instruction, texts)))[places]


def _read_arrays(path: Path) -> Arrays:
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            return {name: np.asarray(file[name]) for name in file.files}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        hint = "" if path.suffix == ".npz" else ". For a LeRobot data set, name its folder."
        raise InputError(f"can't read {path} as an .npz file of plain arrays: {error}{hint}") from None
