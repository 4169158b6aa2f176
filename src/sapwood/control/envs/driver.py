"""`Driver`: steps one gymnasium environment by action chunks. It runs in the trainer, in a worker or on a robot."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sapwood.control.envs.contract import CheckedEnv
from sapwood.control.envs.spaces import Spaces
from sapwood.core.errors import InputError

Arrays = dict[str, NDArray[Any]]
MAX_CHANNELS = 16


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

    `floor` and `ceiling` narrow the bounds of its actions.
    """

    def __init__(
        self, env: Any, pixels: int | None = None, floor: Any = None, ceiling: Any = None, kept_state: int = 0
    ) -> None:
        from gymnasium import spaces

        self._env, self._checked, self._pixels, self._flatten = env, CheckedEnv(env), pixels, spaces.flatten
        obs, act = env.observation_space, env.action_space
        parts: dict[str | None, Any] = dict(obs.spaces.items()) if isinstance(obs, spaces.Dict) else {None: obs}
        images = [key for key, part in parts.items() if part.dtype == np.uint8 and len(part.shape or ()) == 3]
        if len(images) > 1:
            raise InputError(f"an observation can have one image, and this has {images}. Choose with a wrapper.")
        if images and (shape := parts[images[0]].shape)[0] <= MAX_CHANNELS < shape[2]:
            raise InputError(f"an image is [height, width, channels], and {shape} has channels first. Transpose it.")
        self._image, self._is_flat = images[:1], isinstance(obs, spaces.Box) and len(obs.shape) == 1
        self._state = {key: part for key, part in parts.items() if key not in images}
        if not all(part.is_np_flattenable for part in self._state.values()):
            raise InputError(f"the observation space {obs} has no fixed size")
        shapes: dict[str, Any] = {"state": (sum(map(spaces.flatdim, self._state.values())),)} if self._state else {}
        shapes |= {"image": parts[images[0]].shape} if images else {}

        if isinstance(act, spaces.Box):
            low, high = act.low, act.high
        elif isinstance(act, spaces.Discrete | spaces.MultiDiscrete):
            low, high = (act.start, act.start + (act.n if isinstance(act, spaces.Discrete) else act.nvec) - 1)
        elif isinstance(act, spaces.MultiBinary):
            low, high = np.zeros(act.shape), np.ones(act.shape)
        else:
            raise InputError(f"an action space must be Box, Discrete, MultiDiscrete or MultiBinary, not {act}")
        low, high = np.ravel(low).astype(float), np.ravel(high).astype(float)
        try:
            low = low if floor is None else np.maximum(low, floor)
            high = high if ceiling is None else np.minimum(high, ceiling)
        except ValueError:
            raise InputError(f"a bound is one number, or one for each of an action's {len(low)}") from None
        self._shape, self._dtype = act.shape, act.dtype
        # Shaped and typed like a chunk of one, since NumPy takes longer to broadcast and cast than to clip.
        self._low, self._high = (x[None].astype(np.float32 if act.dtype == np.float32 else float) for x in (low, high))
        if kept_state > (size := shapes.get("state", (0,))[0]):
            raise InputError(f"env.kept_state is {kept_state}, and the state has {size} numbers")
        if pixels:
            shapes = {"image": (pixels, pixels, 3)} | ({"state": (kept_state,)} if kept_state else {})
        self._kept_state, self._has_begun = kept_state, False
        shapes = {name: tuple(map(int, shape)) for name, shape in shapes.items()}
        is_discrete = not np.issubdtype(act.dtype, np.floating)
        self.spaces = Spaces(shapes, tuple(low.tolist()), tuple(high.tolist()), is_discrete, is_scalar=act.shape == ())

    def reset(self, seed: int) -> Arrays:
        self._has_begun = True
        return self._observe(self._checked.reset(seed))

    def expert_action(self) -> NDArray[np.float32]:
        try:
            act = self._env.get_wrapper_attr("expert_action")
        except AttributeError:
            raise InputError(f"{self._env} has no scripted expert. Give control.demonstrations a file.") from None
        return np.ravel(act() if self._has_begun else np.zeros(self._shape)).astype(np.float32)

    def step(self, actions: NDArray[Any], before_each: Callable[[], None] | None = None) -> Outcome:
        """`actions` is [at least 1, action size]. They are clipped to their bounds, and stop where the episode does."""
        total, steps, success = 0.0, 0, None
        for action in np.minimum(np.maximum(actions, self._low), self._high).astype(self._dtype, copy=False):
            if before_each:
                before_each()
            shaped = action.reshape(self._shape) if self._shape else action.item()
            raw, reward, terminated, truncated, info = self._checked.step(shaped)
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
        """Always a copy, since an environment may reuse its arrays."""
        if not self._pixels:
            return self._parts(raw)
        kept = {"state": self._parts(raw)["state"][: self._kept_state]} if self._kept_state else {}
        return {"image": self.render(self._pixels, square=True), **kept}

    def _parts(self, raw: Any) -> Arrays:
        if self._is_flat:
            return {"state": np.array(raw, np.float32).reshape(-1)}
        flat: list[Any] = [self._flatten(part, raw if key is None else raw[key]) for key, part in self._state.items()]
        observation: Arrays = {"state": np.concatenate(flat, dtype=np.float32)} if flat else {}
        for key in self._image:
            observation["image"] = np.array(raw if key is None else raw[key], np.uint8)
        return observation


def resized(frame: NDArray[np.uint8], size: int, square: bool = False) -> NDArray[np.uint8]:
    """Shrinks a frame until its longer side is at most `size`, or if `square` resizes it to `size` by `size`."""
    from PIL import Image

    picture = Image.fromarray(frame).convert("RGB")
    if square:
        return np.array(picture.resize((size, size), Image.Resampling.BOX))
    picture.thumbnail((size, size))
    return np.array(picture)
