"""Converts between gymnasium's spaces, however they nest, and Sapwood's named arrays and flat actions."""

import logging
import math
from collections.abc import Iterator
from functools import reduce
from itertools import accumulate
from operator import getitem
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sapwood.control.envs.spaces import CAMERA_PREFIX, INSTRUCTION_BYTES, encode_instruction
from sapwood.control.notices import say_once
from sapwood.core.errors import InputError

Arrays = dict[str, NDArray[Any]]
KeyPath = tuple[Any, ...]
"""The Dict keys and Tuple indices that lead to one part of a space."""

MAX_CHANNELS = 16


def _leaves(space: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """The parts that are neither Dict nor Tuple, in the order in which gymnasium flattens them."""
    from gymnasium import spaces

    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(part, (*path, key))
    else:
        yield path, space


def _at(value: Any, path: KeyPath) -> Any:
    return reduce(getitem, path, value)


def _dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


class ObservationLayout:
    """Sorts an observation's parts into cameras, an instruction and a flat state.

    A frame is a uint8 array of three dimensions. One inside a Tuple or an inner Dict is a camera if `nested_frames`
    is true. If that is None, it is a camera only where the observation has no other.
    """

    def __init__(self, space: Any, instruction_key: str | None, nested_frames: bool | None) -> None:
        from gymnasium import spaces

        is_dict = isinstance(space, spaces.Dict)
        if instruction_key is not None and not (is_dict and instruction_key in space.spaces):
            found = f"whose keys are {list(space.spaces)}" if is_dict else f"which is no Dict but {space}"
            raise InputError(f"instruction_key is {instruction_key!r}, and that is not in the observation, {found}")
        parts = {path: part for path, part in _leaves(space) if instruction_key is None or path[0] != instruction_key}
        frames = [path for path, part in parts.items() if part.dtype == np.uint8 and len(part.shape or ()) == 3]
        outer = [path for path in frames if len(path) == int(is_dict)]
        cameras = frames if nested_frames or (nested_frames is None and not outer) else outer
        self._state = {path: part for path, part in parts.items() if path not in cameras}
        if not all(part.is_np_flattenable for part in self._state.values()):
            raise InputError(
                f"the observation space {space} has no fixed size. If a part is text, set instruction_key."
            )
        self._cameras = {CAMERA_PREFIX + _dotted(path) if cameras[1:] else "image": path for path in cameras}
        if len(self._cameras) < len(cameras):
            raise InputError(f"two of the cameras {cameras} would have the same name. Rename one with a wrapper.")
        self._channels_first = {path for path in cameras if parts[path].shape[0] <= MAX_CHANNELS < parts[path].shape[2]}
        self._instruction_key, self._flatten = instruction_key, spaces.flatten
        self._is_flat = isinstance(space, spaces.Box) and len(space.shape) == 1
        for path in frames:
            if path not in cameras and parts[path].shape[1] > MAX_CHANNELS:  # a smaller one is likelier a grid
                advice = "To make it a camera, set nested_frames."
                say_once(logging.WARNING, f"The frame at {_dotted(path)} is flattened into the state. {advice}")

        self.shapes: dict[str, tuple[int, ...]] = {}
        if self._state:
            self.shapes["state"] = (int(sum(map(spaces.flatdim, self._state.values()))),)
        for name, path in self._cameras.items():
            shape = tuple(map(int, parts[path].shape))
            self.shapes[name] = (*shape[1:], shape[0]) if path in self._channels_first else shape
        if instruction_key is not None:
            self.shapes["instruction"] = (INSTRUCTION_BYTES,)
        self._frame_shapes = {path: parts[path].shape for path in cameras}

    def arrays(self, raw: Any) -> Arrays:
        """Always copies, since an environment may reuse its arrays."""
        if self._is_flat:
            return {"state": np.array(raw, np.float32).reshape(-1)}
        flat: list[Any] = [self._flatten(part, _at(raw, path)) for path, part in self._state.items()]
        observation: Arrays = {"state": np.concatenate(flat, dtype=np.float32)} if flat else {}
        for name, path in self._cameras.items():
            frame = np.asarray(_at(raw, path)).reshape(self._frame_shapes[path])
            frame = frame.transpose(1, 2, 0) if path in self._channels_first else frame
            observation[name] = np.array(frame, np.uint8, order="C")
        if self._instruction_key is not None:
            observation["instruction"] = encode_instruction(raw[self._instruction_key])
        return observation


class ActionLayout:
    """An action is its parts' numbers end to end. Beside continuous parts, a discrete one is rounded from a number."""

    def __init__(self, space: Any) -> None:
        from gymnasium import spaces

        self._space, self._parts = space, dict(_leaves(space))
        if not self._parts:
            raise InputError(f"the action space {space} is empty")
        bounds = {path: _bounds(part) for path, part in self._parts.items()}
        self.low, self.high = (np.concatenate(side) for side in zip(*bounds.values(), strict=True))
        self.is_discrete = all(part.dtype.kind != "f" for part in self._parts.values())
        self.is_scalar, self._is_single = space.shape == (), () in self._parts
        self.dtype = space.dtype if self._is_single else np.dtype(float)
        self._ends = list(accumulate(math.prod(part.shape) for part in self._parts.values()))
        for path, (low, high) in bounds.items():
            if not (self.is_discrete or isinstance(self._parts[path], spaces.Box) or (high - low <= 1).all()):
                raise InputError(
                    f"the action's part {_dotted(path)} is {self._parts[path]}, beside continuous parts. There a "
                    "discrete part is rounded from a number, which suits only two choices. If the choices are in "
                    "order, make it a Box of integers. If not, make it a Box with a score for each, with a wrapper."
                )

    def build(self, flat: NDArray[Any]) -> Any:
        """The environment's own form of `flat` [action size], which is of `dtype` and within the bounds."""
        if self._is_single:
            return flat.item() if self.is_scalar else flat.reshape(self._space.shape)
        return _assemble(self._space, iter(np.split(flat, self._ends[:-1])))

    def flatten(self, action: Any) -> NDArray[np.float32]:
        return np.concatenate([np.ravel(_at(action, path)) for path in self._parts]).astype(np.float32)


def _assemble(space: Any, pieces: Iterator[NDArray[Any]]) -> Any:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        return {key: _assemble(part, pieces) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_assemble(part, pieces) for part in space)
    piece = (next(pieces) if space.dtype.kind == "f" else np.rint(next(pieces))).astype(space.dtype)
    return piece.item() if isinstance(space, spaces.Discrete) else piece.reshape(space.shape)


def _bounds(space: Any) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    from gymnasium import spaces

    low: Any
    if isinstance(space, spaces.Box):
        low, high = space.low, space.high
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        low, high = space.start, space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1
    elif isinstance(space, spaces.MultiBinary):
        low, high = np.zeros(space.shape), np.ones(space.shape)
    else:
        raise InputError(
            "an action space must be Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of those, not "
            f"{space}"
        )
    return np.ravel(low).astype(float), np.ravel(high).astype(float)
