"""Holds an environment to gymnasium's API. Gymnasium's own passive checker only warns, and only at the first step.

What trains correctly is let through: values outside a `Box`'s bounds, a list for an array, or another float type.
"""

import math
import traceback
from collections.abc import Callable, Mapping
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from sapwood.core.errors import InputError

_INTEGERS = (int, np.integer)
_API = (
    "reset(seed=..., options=...) returns (observation, info), and step(action) returns (observation, reward, "
    "terminated, truncated, info)"
)


class CheckedEnv:
    """`reset` and `step` of `env`. A result that breaks the API raises an `InputError` with the cause.

    The observation's value at `instruction_key` must be text, whatever its space says.
    """

    def __init__(self, env: Any, instruction_key: str | None = None) -> None:
        from gymnasium import spaces

        self._env, self._spaces, self._name = env, spaces, type(getattr(env, "unwrapped", env)).__name__
        for name in ("observation_space", "action_space"):
            if not isinstance(space := getattr(env, name, None), spaces.Space):
                raise self._error(f"its {name} must be one of gymnasium.spaces, and is {_kind(space)}")
        self._space, self._instruction_key = env.observation_space, instruction_key

    def reset(self, seed: int) -> Any:
        result = self._call("reset", lambda: self._env.reset(seed=seed))
        if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping | None)):
            raise self._error(f"reset returned {_kind(result)}, with no info. In that API, {_API}")
        self._check(self._space, result[0], "reset's observation")
        return result[0]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Mapping[str, Any]]:
        result = self._call("step", lambda: self._env.step(action))
        if not (isinstance(result, tuple | list) and len(result) == 5):
            raise self._error(f"step returned {_kind(result)}. In that API, {_API}")
        observation, reward, terminated, truncated, info = result
        self._check(self._space, observation, "step's observation")
        if not isinstance(info, Mapping):
            raise self._error(f"step's info must be a dict, and is {_kind(info)}")
        ends = terminated is not None and bool(self._number(terminated, "terminated"))
        is_cut = truncated is not None and bool(self._number(truncated, "truncated"))
        return observation, self._number(reward, "reward"), ends, is_cut, info

    def _call(self, method: str, call: Callable[[], Any]) -> Any:
        """An error from the call itself or from a wrapper of gymnasium's, not from the environment, is a breach."""
        try:
            return call()
        except (TypeError, ValueError, AssertionError) as error:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            module = frame.f_globals.get("__name__", "")
            if module.startswith((__name__, "gymnasium.wrappers.common", "gymnasium.utils.pass")):
                raise self._error(f"{method} failed with {error!r}. In that API, {_API}") from None
            raise

    def _number(self, value: Any, name: str) -> float:
        try:
            return float(value.item() if isinstance(value, np.ndarray) else value)
        except (TypeError, ValueError):
            raise self._error(f"step's {name} must be one number, and is {_kind(value)}") from None

    def _check(self, space: Any, value: Any, name: str) -> None:
        spaces = self._spaces
        if type(space) is spaces.Box and type(value) is np.ndarray:  # this runs at every step, so the usual is quick
            dtype = value.dtype
            if value.shape == space.shape and (dtype == space.dtype or dtype.kind == space.dtype.kind == "f"):
                return
        is_index = type(space) is spaces.Discrete and isinstance(value, _INTEGERS)
        if is_index and 0 <= int(value) - int(space.start) < space.n:
            return
        if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            if fault := self._array_fault(space, value):
                raise self._error(f"{name} {fault}, and its space is {space}")
        elif isinstance(space, spaces.Dict):
            for key, part in space.items():
                if not isinstance(value, Mapping) or key not in value:
                    raise self._error(f"{name} must be a dict with the key {key!r}, and is {_kind(value)}")
                if space is not self._space or key != self._instruction_key:
                    self._check(part, value[key], f"{name}[{key!r}]")
                elif not isinstance(value[key], str):
                    raise self._error(
                        f"{name}[{key!r}] is the instruction, so it must be a str, not {_kind(value[key])}"
                    )
        elif isinstance(space, spaces.Tuple):
            if not hasattr(value, "__len__") or len(value) != len(space):
                raise self._error(f"{name} must have {len(space)} parts, and is {_kind(value)}")
            for index, part in enumerate(space):
                self._check(part, value[index], f"{name}[{index}]")

    def _array_fault(self, space: Any, value: Any) -> str | None:
        try:
            array = np.asarray(value)
        except (TypeError, ValueError):  # such as rows of different lengths
            array = np.asarray(None)
        if array.dtype == object and all(isinstance(item, Real | Decimal | np.bool_) for item in array.flat):
            array = array.astype(float)  # such as a row of a pandas table whose columns differ in type
        if array.dtype.kind not in "biuf":
            return f"is {_kind(value)}, which is no array of numbers"
        is_image = space.dtype == np.uint8 and len(space.shape) == 3
        is_kept_as_float = space is self._space and isinstance(space, self._spaces.Box) and len(space.shape) == 1
        if array.size != math.prod(space.shape) or (is_image and array.shape[-3:] != space.shape):
            return f"has the shape {array.shape}"
        if isinstance(space, self._spaces.Discrete | self._spaces.MultiDiscrete):
            index = array.reshape(space.shape) - space.start
            if ((index < 0) | (index >= getattr(space, "nvec", getattr(space, "n", 0))) | (index % 1 != 0)).any():
                return f"is {array.tolist()}"
        elif array.dtype != space.dtype and space.dtype.kind != "f" and not is_kept_as_float:
            low, high = array.min(), array.max()
            if is_image and not (low >= 0 and high <= 255):
                return f"has values from {low:g} to {high:g}"
            if (array % 1 != 0).any() and not (is_image and high > 1):
                return f"has fractions from {low:g} to {high:g}, which would be cut to whole numbers"
        return None

    def _error(self, fault: str) -> InputError:
        return InputError(f"the environment {self._name} breaks gymnasium's API: {fault}.")


def _kind(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of the shape {value.shape}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)} values"
    return (
        "None" if value is None else "a " + f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
    )
