"""The `rollout` component: each rank runs the run's collector on its share of a batch's groups."""

import asyncio
from collections.abc import Coroutine, Sequence
from dataclasses import replace
from typing import Any

from sapwood.cluster.actor_workers import Published, lend_cached_memory
from sapwood.cluster.env_workers import SpreadEnv
from sapwood.cluster.reward_workers import RemoteScorer
from sapwood.cluster.runtime.handle import Handle, Member
from sapwood.cluster.runtime.worker import Worker
from sapwood.cluster.supervisor import Crew
from sapwood.cluster.worker_config import Job
from sapwood.control.envs.spaces import Spaces
from sapwood.control.setup import ControlWorld
from sapwood.core.errors import InputError, WorkerLostError
from sapwood.core.protocols import Collector
from sapwood.core.records import Group, Share
from sapwood.text.collector import limit_failures
from sapwood.text.envs.env import SingleTurnEnv
from sapwood.text.setup import TextWorld

CANCEL_SECONDS = 0.05


class RolloutWorker(Worker):
    """Each call names its env or reward workers, since those may have been replaced."""

    def __init__(self, job: Job, fingerprint: str, has_helpers: bool) -> None:
        self._config = config = job.config(self._root)
        self._share, self._runner = Share(self.rank, self.world_size), asyncio.Runner()
        self._helpers: list[Member] = []
        self._world: ControlWorld | TextWorld
        if config.env.is_control:
            self._world = ControlWorld(config, self._share, SpreadEnv(self._helpers) if has_helpers else None)
        else:
            self._world = TextWorld(config, self._share)
            if self._world.fingerprint() != fingerprint:
                raise InputError(
                    f"{self._seat.label} has other tasks. An environment must give the same ones each time."
                )
            if has_helpers and isinstance(self._world.env, SingleTurnEnv):
                self._world.env._scorer = RemoteScorer(self._helpers)
        self._collector: Collector[Any] | None = None
        self._held: tuple[Published, Any] | None = None

    def open(self, helpers: Sequence[Member]) -> Spaces | None:
        own = self._share.of(helpers) if self._config.env.is_control else helpers
        # With half the time, a helper that hangs is blamed before the rollout worker that waits for it.
        self._helpers[:] = [replace(x, seat=replace(x.seat, timeout=x.seat.timeout / 2)) for x in own]
        self._collector = self._collector or self._runner.run(self._world.open())
        return self._world.env.spaces if isinstance(self._world, ControlWorld) else None

    def play(self, helpers: Sequence[Member], weights: Published, method: str, *arguments: int) -> list[Group]:
        spaces = self.open(helpers)
        if not self._held or self._held[0] != weights:
            self._held = None
            self._held = weights, self._policy(weights, spaces)
        groups = self._runner.run(_unless_cancelled(getattr(self._collector, method)(self._held[1], *arguments)))
        lend_cached_memory()
        return groups

    def _policy(self, weights: Published, spaces: Spaces | None) -> Any:
        from sapwood.control.collector import Snapshot
        from sapwood.control.factories import new_policy
        from sapwood.engine.model.device import choose_device

        device = "cpu" if self._config.engine else choose_device(self._config.model.device).type
        trained = weights.fetch(device, self._seat.timeout / 2)
        if spaces is None:
            return trained
        policy = new_policy(self._config.policy, spaces).to(device)
        policy.load_state_dict(trained[0])
        return Snapshot(policy, *trained[1:])

    def close(self) -> None:
        self._runner.run(self._world.close())


async def _unless_cancelled(playing: Coroutine[Any, Any, list[Group]]) -> list[Group]:
    """So that Ctrl-C stops a robot at once, and not at the end of its batch."""
    import ray

    task = asyncio.create_task(playing)
    while not (await asyncio.wait([task], timeout=CANCEL_SECONDS))[0]:
        if ray.get_runtime_context().is_canceled() and not task.cancelling():
            task.cancel()
    return [] if task.cancelled() else task.result()


class ClusterCollector:
    def __init__(self, crew: Crew, max_failure_rate: float) -> None:
        self._crew, self._max_failure_rate = crew, max_failure_rate

    async def open(self) -> Spaces | None:
        return (await self._on_each("open"))[0]

    async def collect(self, policy: Published, step: int, draw: int) -> list[Group]:
        return await self._play(policy, "collect", step, draw)

    async def evaluate(self, policy: Published) -> list[Group]:
        return await self._play(policy, "evaluate")

    async def _play(self, *arguments: Any) -> list[Group]:
        groups = [group for share in await self._on_each("play", *arguments) for group in share]
        scores = [episode.score for group in groups for episode in group if episode.role is None]
        limit_failures(scores, len(scores), self._max_failure_rate)
        return groups

    async def _on_each(self, method: str, *arguments: Any) -> list[Any]:
        """A rank's share depends only on its arguments, so it is the same when it is done again."""
        crew = self._crew

        def begin(rank: int) -> Handle:
            return Handle(
                [crew.members("rollout")[rank]], method, crew.members("env") or crew.members("reward"), *arguments
            )

        async def finish(rank: int) -> Any:
            while True:
                try:
                    return (await handles[rank])[0]
                except WorkerLostError as lost:
                    crew.recover(lost)
                    handles[rank] = begin(rank)

        handles = list(map(begin, range(len(crew.members("rollout")))))
        tasks = [asyncio.create_task(finish(rank)) for rank in range(len(handles))]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task, handle in zip(tasks, handles, strict=True):
                task.cancel()
                handle._cancel()
