"""`ControlSetup`: a config's simulators, and the collector and learner that go with them."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Sequence, Set
from functools import partial
from typing import TYPE_CHECKING

from sapwood.config.saving import saved_form
from sapwood.config.schema import Config
from sapwood.control.demonstrations.fingerprint import demonstrations_digest
from sapwood.control.envs.batched_env import BatchedEnv
from sapwood.control.envs.vector_env import VectorEnv
from sapwood.core.errors import InputError
from sapwood.core.records import WHOLE, Group, Share
from sapwood.core.traits import Bounds
from sapwood.system.watchdog import call_with_limit

if TYPE_CHECKING:
    from sapwood.control.collector import ControlCollector
    from sapwood.control.learner import ControlLearner

DEFAULT_NUM_ENVS = 16
START_SECONDS = 600.0
"""The least time that a simulator gets to start, which may load assets or compile kernels."""
_DEPLOYMENT_OPTIONS = ("workers", "address", "timeout_seconds", "assets")


class ControlSetup:
    """Its collector runs a `share` of each batch. Pass `env` to use simulators that are started elsewhere."""

    held_out_tasks = 2**30
    """Every odd seed below 2**31 is a held-out task, unless the environment has fixed start states."""
    reward_bounds: Bounds | None = None

    def __init__(self, config: Config, share: Share = WHOLE, env: BatchedEnv | None = None) -> None:
        self.env: BatchedEnv = env or config.env.bind()()
        self.env.needs_camera = config.policy.traits.needs_camera
        if self.env.seeded_suite:
            self.held_out_tasks = self.env.seeded_suite.episodes
        is_small = config.policy.traits.is_small and isinstance(self.env, VectorEnv)
        if is_small and config.model.device == "auto" and not config.cluster:  # there, the placement chooses
            # Its simulators step on the CPU, and each step's copies and kernel launches would outlast the policy.
            config = config.model_copy(update={"model": config.model.model_copy(update={"device": "cpu"})})
        self._config, self._share = config, share

    def fingerprint(self) -> str:
        saved = saved_form(self._config, defaults=False)["env"]
        env = {key: value for key, value in saved.items() if key not in _DEPLOYMENT_OPTIONS}
        digest = hashlib.sha256(json.dumps(env, sort_keys=True).encode())
        if path := self._config.control.demonstrations:
            digest.update(demonstrations_digest(path))
        return digest.hexdigest()

    def held_out_fingerprint(self) -> str:
        return ""

    def task_hashes(self, groups: Sequence[Group]) -> list[int]:
        return []  # no run trains on an odd seed

    def notes_on_test_file(self) -> list[str]:
        return []

    def leave_out(self, trained: Set[int]) -> int:
        return 0

    @property
    def _has_horizon(self) -> bool:
        return bool(self._config.control.horizon and not self._config.control.world_model)

    @property
    def environments(self) -> int:
        """How many this process steps at once."""
        loop = self._config.loop
        rows = loop.batch_size if self._has_horizon else self._config.control.num_envs or DEFAULT_NUM_ENVS
        episodes = max(loop.batch_size * loop.group_size, self._config.eval.max_tasks * self._config.eval.samples)
        return max(1, len(self._share.of(range(min(rows, episodes)))))

    async def open(self) -> ControlCollector:
        rows = self.environments
        seconds = math.inf if self.env.has_own_timeout else max(START_SECONDS, self._config.rollouts.timeout_seconds)
        call_with_limit("the simulator", seconds, partial(self.env.open, rows, renders=bool(self._config.eval.gifs)))
        if self._has_horizon and self.env.count < rows:
            raise InputError(
                f"with control.horizon, loop.batch_size counts environments. This process needs {rows}, and "
                f"there are {self.env.count}."
            )

        from sapwood.control.collector import new_collector  # not at the top: a config is checked without torch

        return await new_collector(self.env, self._config, self._share)

    def new_learner(self) -> ControlLearner:
        from sapwood.control.learner import new_learner

        return new_learner(self.env.spaces, self._config)

    async def best_constant_reward(self) -> None:
        return None

    async def close(self) -> None:
        self.env.close()
