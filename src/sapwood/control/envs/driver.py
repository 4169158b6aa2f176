"""`Driver`: steps one gymnasium environment by action chunks. It runs in the trainer, in a worker or on a robot."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sapwood.control.envs.contract import CheckedEnv
from sapwood.control.envs.gym_spaces import ActionLayout, Arrays as Arrays, ObservationLayout
from sapwood.control.envs.spaces import Spaces
from sapwood.core.errors import InputError


class Outcome(NamedTuple):
    """The result of one action chunk in one environment. The fields are documented on `Steps`."""

    observation: Arrays
    reward: float
    steps: int
    terminated: bool
    truncated: bool
    success: bool | None = None
    success_now: bool = False


class Driver:
    """With `pixels`, the observation is the rendered frame at that size, and the first `kept_state` state values.

    `floor` and `ceiling` narrow the bounds of its actions. `instruction_key` is the key of a Dict observation whose
    value is the task in words. `nested_frames` is as for `ObservationLayout`.
    """

    def __init__(
        self,
        env: Any,
        pixels: int | None = None,
        floor: Any = None,
        ceiling: Any = None,
        kept_state: int = 0,
        instruction_key: str | None = None,
        nested_frames: bool | None = False,
    ) -> None:
        self._env, self._checked, self._pixels = env, CheckedEnv(env, instruction_key), pixels
        self._observations = ObservationLayout(env.observation_space, instruction_key, nested_frames)
        self._actions = act = ActionLayout(env.action_space)
        shapes, low, high = self._observations.shapes, act.low, act.high
        try:
            low = low if floor is None else np.maximum(low, floor)
            high = high if ceiling is None else np.minimum(high, ceiling)
        except ValueError:
            raise InputError(f"a bound is one number, or one for each of an action's {len(low)}") from None
        # Shaped and typed like a chunk of one, since NumPy takes longer to broadcast and cast than to clip.
        self._low, self._high = (x[None].astype(np.float32 if act.dtype == np.float32 else float) for x in (low, high))
        if kept_state > (size := shapes.get("state", (0,))[0]):
            raise InputError(f"env.kept_state is {kept_state}, and the state has {size} numbers")
        if pixels:
            kept = {"state": (kept_state,)} if kept_state else {}
            shapes = {"image": (pixels, pixels, 3)} | kept | _instruction_of(shapes)
        self._kept_state, self._has_begun = kept_state, False
        self.spaces = Spaces(shapes, tuple(low.tolist()), tuple(high.tolist()), act.is_discrete, act.is_scalar)

    def reset(self, seed: int) -> Arrays:
        self._has_begun = True
        return self._observe(self._checked.reset(seed))

    def expert_action(self) -> NDArray[np.float32]:
        try:
            act = self._env.get_wrapper_attr("expert_action")
        except AttributeError:
            raise InputError(f"{self._env} has no scripted expert. Give control.demonstrations a file.") from None
        return self._actions.flatten(act()) if self._has_begun else np.zeros(self.spaces.action_size, np.float32)

    def step(self, actions: NDArray[Any], before_each: Callable[[], None] | None = None) -> Outcome:
        """`actions` is [at least 1, action size]. They are clipped to their bounds, and stop where the episode does."""
        total, steps, success = 0.0, 0, None
        for action in np.minimum(np.maximum(actions, self._low), self._high).astype(self._actions.dtype, copy=False):
            if before_each:
                before_each()
            raw, reward, terminated, truncated, info = self._checked.step(self._actions.build(action))
            total, steps = total + reward, steps + 1
            now = info.get("success", info.get("is_success"))
            if now is not None:
                success = bool(success or now)
            if terminated or truncated:
                break
        return Outcome(self._observe(raw), total, steps, terminated, truncated, success, bool(now))

    def render(self, size: int, square: bool = False) -> NDArray[np.uint8]:
        if viewer := getattr(getattr(self._env.unwrapped, "mujoco_renderer", None), "viewer", None):
            viewer.make_context_current()  # or it renders in another env's context: black once that one closes
        frame = self._env.render()
        if not isinstance(frame, np.ndarray):
            raise InputError(f"{self._env} draws no frames. It needs render_mode='rgb_array'.")
        return resized(frame, size, square)

    def close(self) -> None:
        if hasattr(self._env, "close"):  # or this error would hide the one that a class without it is refused with
            self._env.close()

    def _observe(self, raw: Any) -> Arrays:
        parts = self._observations.arrays(raw)
        if not self._pixels:
            return parts
        kept = {"state": parts["state"][: self._kept_state]} if self._kept_state else {}
        return {"image": self.render(self._pixels, square=True)} | kept | _instruction_of(parts)


def _instruction_of(parts: dict[str, Any]) -> dict[str, Any]:
    return {name: part for name, part in parts.items() if name == "instruction"}


def resized(frame: NDArray[np.uint8], size: int, square: bool = False) -> NDArray[np.uint8]:
    """Shrinks a frame until its longer side is at most `size`, or if `square` resizes it to `size` by `size`."""
    from PIL import Image

    picture = Image.fromarray(frame).convert("RGB")
    if square:
        return np.array(picture.resize((size, size), Image.Resampling.BOX))
    picture.thumbnail((size, size))
    return np.array(picture)
