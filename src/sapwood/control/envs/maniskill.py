"""The `maniskill` environment (Tao et al. 2024): copies on the CPU, or one batched simulator on the GPU."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from pydantic import NonNegativeInt

from sapwood.control.envs.batched_env import BatchedEnv, Observations, Steps, TensorEnv
from sapwood.control.envs.driver import resized
from sapwood.control.envs.gym_env import GymCopies, GymId, Kwargs, make_gymnasium
from sapwood.control.envs.spaces import Spaces
from sapwood.core.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor


NO_VULKAN = (
    "ManiSkill needs a Vulkan device, even with no rendering. With a GPU, install its driver's Vulkan support. Without "
    "one, install the loader (libvulkan1) and conda-forge's mesa-lavapipe, and set VK_ICD_FILENAMES to the lvp_icd "
    "file in its share/vulkan/icd.d."
)


class ManiSkillEnv:
    needs_extra = ("mani_skill", "maniskill")
    is_control = True

    def __new__(  # type: ignore[misc]
        cls,
        *,
        id: GymId,
        sim_backend: Literal["physx_cpu", "physx_cuda"] = "physx_cpu",
        kwargs: Kwargs | None = None,
        workers: NonNegativeInt = 0,
    ) -> BatchedEnv:
        options = {"obs_mode": "state", "sim_backend": sim_backend} | (kwargs or {})
        if options["obs_mode"] != "state":
            raise InputError("ManiSkill is supported with obs_mode `state` only")
        if sim_backend == "physx_cpu":
            return GymCopies(partial(_make_one, id, options), workers, None)
        if workers:
            raise InputError("env.workers would be ignored, because physx_cuda is batched itself")
        return BatchedManiSkill(id, options)


def _make(id: str, options: dict[str, Any], renders: bool) -> Any:
    try:
        import mani_skill.envs  # noqa: F401 (it registers the ids)

        return make_gymnasium(id, options, renders)
    except RuntimeError as error:
        if any(sign in str(error).lower() for sign in ("vulkan", "vk::", "render", "physical device")):
            raise InputError(f"{NO_VULKAN} ({str(error).splitlines()[0]})") from None
        raise


def _make_one(id: str, options: dict[str, Any], renders: bool) -> Any:
    env = _make(id, options, renders)
    from mani_skill.utils.wrappers.gymnasium import CPUGymWrapper

    class EndingAtFailure(CPUGymWrapper):  # type: ignore[misc]
        """Terminates only on failure. Dense rewards are positive, so ending at success would reward stalling."""

        def step(self, action: Any) -> tuple[Any, ...]:
            seen, reward, _, truncated, info = super().step(action)
            return seen, reward, bool(info.get("fail")), truncated, info

    return EndingAtFailure(env)


class BatchedManiSkill(TensorEnv):
    def __init__(self, id: str, options: dict[str, Any]) -> None:
        self._id, self._options = id, options
        self._env: Any = None

    def open(self, count: int, renders: bool) -> None:
        self._env, self.count = _make(self._id, self._options | {"num_envs": count}, renders), count
        obs, act = self._env.unwrapped.single_observation_space, self._env.unwrapped.single_action_space
        self.spaces = Spaces({"state": obs.shape}, tuple(act.low.tolist()), tuple(act.high.tolist()))

    def reset(self, seeds: Mapping[int, int]) -> Observations:
        """Resets row by row. In one call all rows would use the first seed's RNG, and a group's starts would differ."""
        for row, seed in seeds.items():
            state, _ = self._env.reset(seed=[seed] * self.count, options={"env_idx": [row]})
        return {"state": state}

    def advance(self, actions: Tensor) -> Steps:
        state, rewards, _, truncated, info = self._env.step(actions.to(self._env.unwrapped.device))
        ones = rewards.new_ones(self.count)
        failed, success = info.get("fail", ones == 0), info.get("success")
        return Steps({"state": state}, rewards, ones, failed, truncated, success, success)

    def render(self, row: int, size: int) -> NDArray[np.uint8]:
        return resized(self._env.render()[row].cpu().numpy(), size)

    def close(self) -> None:
        if self._env is not None:
            self._env.close()
