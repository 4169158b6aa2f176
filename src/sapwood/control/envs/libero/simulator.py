"""One row of the `libero` environment: episodes of any of its tasks, as published policies expect them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sapwood.control.envs.driver import Arrays, Driver
from sapwood.control.envs.libero.package import STARTS, Task, import_simulator
from sapwood.control.envs.libero.scene import Scene
from sapwood.control.envs.spaces import CAMERA_PREFIX, INSTRUCTION_BYTES
from sapwood.control.envs.task_suite import TaskSuite

CAMERAS = {"image": "agentview", "wrist_image": "robot0_eye_in_hand"}
IDLE_ACTION = np.array([0.0, 0.0, 0.0, 0.0, 0.0, 0.0, -1.0])
"""The arm stays and the gripper opens, while objects fall into place."""


@dataclass(frozen=True)
class Settings:
    cameras: tuple[str, ...]
    image_size: int
    idle_steps: int
    trains_on_fixed_starts: bool


class LiberoSimulator:
    """It has gymnasium's API. Its observations have no frames: `frame` draws one when it is asked."""

    def __init__(self, settings: Settings, tasks: Sequence[Task], assets: Path, renders: bool) -> None:
        from gymnasium import spaces

        self.settings, self._tasks, self._suite = settings, tasks, TaskSuite(len(tasks), STARTS)
        self._renders = renders or bool(settings.cameras)
        self._control_env = import_simulator(assets, self._renders)
        self._scene: Scene | None = None
        self._frames: dict[str, NDArray[np.uint8]] = {}
        state = spaces.Box(-np.inf, np.inf, (8,))
        self.observation_space = spaces.Dict({"state": state, "instruction": spaces.Text(INSTRUCTION_BYTES)})
        self.action_space = spaces.Box(-1, 1, IDLE_ACTION.shape)

    def reset(self, *, seed: int) -> tuple[dict[str, Any], dict[str, Any]]:
        task, start = self._tasks[self._suite.task_of(seed)], self._suite.start_of(seed)
        if not self._scene or self._scene.task is not task:
            self.close()
            self._scene = Scene(self._control_env, task, self._renders)
        if seed % 2 or self.settings.trains_on_fixed_starts:
            # A fixed state leaves out the furniture. Its place must not depend on which other tasks were chosen.
            sensors = self._scene.restart(self._suite.held_out_seed(start), task.starts[start])
        else:
            sensors = self._scene.restart(seed, None)
        for _ in range(self.settings.idle_steps):
            sensors, _ = self._scene.step(IDLE_ACTION)
        self._steps, self._frames = 0, {}
        return _observation(task, sensors), {}

    def step(self, action: NDArray[np.float32]) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        assert self._scene is not None
        task, (sensors, success) = self._scene.task, self._scene.step(action)
        self._steps, self._frames = self._steps + 1, {}
        is_out_of_time = self._steps >= task.max_steps and not success
        return _observation(task, sensors), float(success), success, is_out_of_time, {"success": success}

    def frame(self, camera: str) -> NDArray[np.uint8]:
        assert self._scene is not None
        if camera not in self._frames:
            self._frames[camera] = self._scene.frame(CAMERAS[camera], self.settings.image_size)
        return self._frames[camera]

    def render(self) -> NDArray[np.uint8]:
        return self.frame("image")

    @property
    def unwrapped(self) -> "LiberoSimulator":
        return self

    def close(self) -> None:
        scene, self._scene = self._scene, None
        if scene:
            scene.close()


class LiberoDriver(Driver):
    """Draws the cameras once for each chunk of actions. In software, a frame costs several steps of physics."""

    def __init__(self, env: LiberoSimulator, **options: Any) -> None:
        super().__init__(env, **options)
        self._cameras, size = {CAMERA_PREFIX + name: name for name in env.settings.cameras}, env.settings.image_size
        frames = dict.fromkeys(self._cameras, (size, size, 3))
        self.spaces = replace(self.spaces, observations={**self.spaces.observations, **frames})

    def _observe(self, raw: Any) -> Arrays:
        return super()._observe(raw) | {part: self._env.frame(name) for part, name in self._cameras.items()}


def _observation(task: Task, sensors: Mapping[str, Any]) -> dict[str, Any]:
    parts = sensors["robot0_eef_pos"], axis_angle(sensors["robot0_eef_quat"]), sensors["robot0_gripper_qpos"]
    return {"state": np.concatenate(parts, dtype=np.float32), "instruction": task.instruction}


def axis_angle(quaternion: NDArray[Any]) -> NDArray[np.float64]:
    """Of (x, y, z, w). The angle is not wrapped at pi, where the gripper usually is: the data sets' is not either."""
    *axis, w = map(float, quaternion)
    half = math.acos(min(max(w, -1.0), 1.0))
    return np.array(axis) * (2 * half / math.sin(half) if abs(w) < 1 else 0.0)
