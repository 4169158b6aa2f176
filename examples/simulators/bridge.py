"""What the two servers beside this file share: their options, and a gymnasium view of a simulator's tensors."""

import os

import gymnasium
import numpy as np
from gymnasium import spaces

import sapwood

MAX_CHANNELS = 16
PATIENCE_SECONDS = 3600.0
"""A simulator stands still between requests, so the watchdog need not hurry a slow policy."""


def add_options(parser):
    parser.add_argument("--host", default="127.0.0.1", help="nothing is encrypted, so prefer an SSH tunnel to this")
    parser.add_argument("--port", type=int, default=8115)
    parser.add_argument("--observe", help="the parts to observe, in order, as NAME,NAME. NEW=NAME renames a camera")
    parser.add_argument("--instruction", help="the task in words")
    parser.add_argument("--low", type=float, help="a lower bound for every number of an action")
    parser.add_argument("--high", type=float, help="an upper bound for every number of an action")


def require_key(parser):
    """Checked first, since a simulator takes minutes to start."""
    if not os.environ.get("SAPWOOD_ROBOT_KEY", "").strip():
        parser.error("set SAPWOOD_ROBOT_KEY to the same secret here and for the trainer")


def serve(simulator, options):
    """Blocks, and steps `simulator` in the calling thread. Omniverse Kit needs that to be the main thread."""
    sapwood.serve_env(
        Bridge(simulator, options.observe, options.instruction),
        host=options.host,
        port=options.port,
        low=options.low,
        high=options.high,
        watchdog_seconds=PATIENCE_SECONDS,
        stop=lambda: None,
        instruction_key="instruction" if options.instruction else None,
    )


class Bridge(gymnasium.Env):
    """`simulator` has an `action_space`, `reset(seed)` and `step(action)`, and observes a flat dict of tensors.

    The spaces come from a first observation, because Isaac Lab declares its uint8 frames as floats.
    """

    def __init__(self, simulator, observe, instruction):
        self._simulator, self._instruction, self.action_space = simulator, instruction, simulator.action_space
        parts = simulator.reset(0)
        shapes = {name: list(part.shape) for name, part in parts.items()}
        print(f"The simulator observes {shapes}", flush=True)
        self._cameras, self._state = {}, []
        for choice in observe.split(",") if observe else parts:
            new, _, name = choice.rpartition("=")
            if name not in parts:
                raise sapwood.InputError(f"--observe names {name!r}, and the simulator observes {list(parts)}")
            if parts[name].ndim < 3:
                if new:
                    raise sapwood.InputError(f"--observe renames {name}, which is no camera")
                if not observe and len(shapes[name]) == 2 and min(shapes[name]) > MAX_CHANNELS:
                    raise sapwood.InputError(
                        f"{name} is {shapes[name]}, like a depth map, and would be flattened into the state. Choose "
                        "the parts with --observe."
                    )
                self._state.append(name)
            elif parts[name].ndim > 3 or _array(parts[name]).dtype != np.uint8:
                raise sapwood.InputError(
                    f"{name} is {parts[name].dtype} {shapes[name]}, and a camera must be a uint8 frame. Turn off its "
                    "normalisation, or leave it out with --observe."
                )
            elif (new or name) in ("state", "instruction", *self._cameras):
                raise sapwood.InputError(
                    f"a camera can't be called {new or name}. Rename it with --observe NEW={name}."
                )
            else:
                self._cameras[new or name] = name
        self.observation_space = spaces.Dict({name: _space_of(x) for name, x in self._observe(parts).items()})

    def reset(self, *, seed=None, options=None):
        return self._observe(self._simulator.reset(seed)), {}

    def step(self, action):
        parts, reward, terminated, truncated, success = self._simulator.step(action)
        info = {} if success is None else {"success": bool(success)}
        return self._observe(parts), float(reward), bool(terminated), bool(truncated), info

    def render(self):
        if not self._cameras:
            raise sapwood.InputError("no camera is observed, so eval.gifs must be 0")
        frame = self._observation[next(iter(self._cameras))]
        frame = frame.transpose(1, 2, 0) if frame.shape[0] <= MAX_CHANNELS < frame.shape[2] else frame
        return frame[..., -3:] if frame.shape[2] >= 3 else frame[..., -1]  # the latest of stacked frames

    def _observe(self, parts):
        self._observation = {new: _array(parts[name]) for new, name in self._cameras.items()}
        if self._state:
            numbers = [_array(parts[name].float()).ravel() for name in self._state]
            self._observation["state"] = np.concatenate(numbers)
        if self._instruction:
            self._observation["instruction"] = self._instruction
        return self._observation


def _array(tensor):
    return tensor.detach().cpu().numpy()


def _space_of(value):
    if isinstance(value, str):
        return spaces.Text(len(value))
    low, high = (0, 255) if value.dtype == np.uint8 else (-np.inf, np.inf)
    return spaces.Box(low, high, value.shape, value.dtype)
