"""The `metaworld` environment: one task of Meta-World (Yu et al. 2019), with a new goal for every seed."""

import logging
import warnings
from functools import partial
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from sapwood.control.envs.gym_env import GymCopies
from sapwood.core.errors import InputError, suggest

log = logging.getLogger(__name__)

FRAME_SIZE = 256
_CAMERA = "corner2"


class MetaWorldEnv(GymCopies):
    needs_extra = ("metaworld", "metaworld")

    def __init__(
        self,
        *,
        task: str,
        workers: NonNegativeInt = 0,
        pixels: PositiveInt | None = None,
        kept_state: NonNegativeInt = 0,
        camera: str = _CAMERA,
    ) -> None:
        super().__init__(partial(_make, task, camera, pixels or FRAME_SIZE), workers, pixels, kept_state)
        self._camera = camera

    def open(self, count: int, renders: bool) -> None:
        if self._camera != _CAMERA and not (renders or self._pixels):
            log.warning("env.camera has no effect, because nothing is drawn. Set env.pixels or eval.gifs.")
        super().open(count, renders)


def _make(task: str, camera: str, size: int, renders: bool) -> Any:
    import gymnasium
    from metaworld.env_dict import ALL_V3_ENVIRONMENTS
    from metaworld.policies import ENV_POLICY_MAP

    class GoalFromSeed(gymnasium.Wrapper[Any, Any, Any, Any]):
        """Meta-World's own `reset` ignores its seed, and its benchmarks reuse 50 goals."""

        def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
            env.seed(seed)
            return self._remember_state(env.reset())

        def step(self, action: Any) -> Any:
            return self._remember_state(env.step(action))

        def _remember_state(self, result: Any) -> Any:
            self._state = result[0].copy()
            return result

        def expert_action(self) -> Any:
            with warnings.catch_warnings(action="ignore"):  # it warns whenever an action will be clipped
                return ENV_POLICY_MAP[task]().get_action(self._state.astype("float32").astype(float))

        def render(self) -> Any:
            return env.render()[::-1] if camera.startswith("corner") else env.render()  # those are mounted upside down

    if task not in ALL_V3_ENVIRONMENTS:
        raise InputError(f"unknown Meta-World task {task!r}. {suggest(task, list(ALL_V3_ENVIRONMENTS))}")
    drawing = {"render_mode": "rgb_array", "camera_name": camera, "width": size, "height": size} if renders else {}
    env = ALL_V3_ENVIRONMENTS[task](**drawing)
    env.model.light_castshadow[:] = env.model.mat_reflectance[:] = 0  # these take 3/4 of a CPU render's time
    env._partially_observable = env._freeze_rand_vec = False
    env._set_task_called = env.seeded_rand_vec = True
    vars(env).pop("sawyer_observation_space", None)  # cached while the goal was hidden, it would clip the goal to 0
    return GoalFromSeed(env)
