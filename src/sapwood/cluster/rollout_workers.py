"""The `rollout` component: each rank runs the run's collector on its share of a batch's groups."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence, Set
from dataclasses import replace
from typing import Any, Generic, TypeVar

from sapwood.cluster.actor_workers import release_cached_memory
from sapwood.cluster.helper_workers import ClusterEnv, RemoteScorer
from sapwood.cluster.published_weights import PublishedWeights
from sapwood.cluster.runtime.handle import Handle, Member
from sapwood.cluster.runtime.worker import Worker
from sapwood.cluster.supervisor import Supervisor
from sapwood.cluster.worker_config import WorkerConfig
from sapwood.config.schema import TEXT, Config
from sapwood.config.warm_start import Phase
from sapwood.control.envs.spaces import Spaces
from sapwood.control.setup import ControlSetup
from sapwood.core.errors import InputError, WorkerLostError
from sapwood.core.protocols import Collector
from sapwood.core.records import Group, Share
from sapwood.system.watchdog import watching
from sapwood.text.collector import limit_failures
from sapwood.text.envs.env import SingleTurnEnv
from sapwood.text.setup import TextSetup

CANCEL_SECONDS = 0.05


class RolloutWorker(Worker):
    """Collects one rank's rollouts. Each call passes the current env or reward workers, as they may be replaced."""

    def __init__(
        self, sent: WorkerConfig, fingerprint: str, helper: str | None, trained: Set[int] = frozenset()
    ) -> None:
        self._config = config = sent.config(self.code_root)
        self._share, self._loop = Share(self.rank, self.world_size), asyncio.Runner()
        self._helpers: list[Member] = []
        self._setup: ControlSetup | TextSetup
        if config.domain is TEXT:
            self._setup = TextSetup(config, self._share)
            if self._setup.fingerprint() != fingerprint:
                label = self.worker_info.label
                raise InputError(f"{label} built different tasks. An environment must always give the same ones.")
            if trained:
                self._setup.leave_out(trained)
            if helper and isinstance(self._setup.env, SingleTurnEnv):
                self._setup.env.configured_scorer = RemoteScorer(self._helpers)
        else:
            self._setup = ControlSetup(config, self._share, ClusterEnv(self._helpers) if helper else None)
        self._divides_helpers = helper == "env"
        self._collector: Collector[Any] | None = None
        self._weights: tuple[PublishedWeights, Any] | None = None

    def open(self, helpers: Sequence[Member]) -> Spaces | None:
        own = self._share.of(helpers) if self._divides_helpers else helpers
        # Halve the timeout, so that a hung helper is reported, and not the rollout worker that waits for it.
        self._helpers[:] = [replace(x, info=replace(x.info, timeout=x.info.timeout / 2)) for x in own]
        self._collector = self._collector or self._loop.run(self._setup.open())
        return self._setup.env.spaces if isinstance(self._setup, ControlSetup) else None

    def run(
        self, helpers: Sequence[Member], weights: PublishedWeights | None, method: str, *arguments: int
    ) -> list[Group]:
        self.open(helpers)
        if weights and (not self._weights or self._weights[0] != weights):
            self._weights = None  # so that two versions are never in memory at once
            self._weights = weights, weights.fetch(_snapshot_device(self._config), self.worker_info.timeout / 2)
        policy = self._weights[1] if weights and self._weights else None
        with watching():
            groups = self._loop.run(_unless_cancelled(getattr(self._collector, method)(policy, *arguments)))
        release_cached_memory()
        return groups

    def close(self) -> None:
        self._loop.run(self._setup.close())


def _snapshot_device(config: Config) -> str | None:
    """An action policy's snapshot holds unfinished episodes, which must be where the rollouts are.

    An engine's weights only pass through on their way to files, so they have no device.
    """
    from sapwood.control.devices import Devices
    from sapwood.engine.model.device import choose_device

    if config.domain is not TEXT:
        return Devices.of(config).rollouts.type
    return None if config.engine else choose_device(config.model.device).type


async def _unless_cancelled(rollout: Coroutine[Any, Any, list[Group]]) -> list[Group]:
    """Runs `rollout` until Ray cancels the call, so that Ctrl-C stops a robot at once and not after its batch."""
    import ray

    task = asyncio.create_task(rollout)
    while not (await asyncio.wait([task], timeout=CANCEL_SECONDS))[0]:
        if ray.get_runtime_context().is_canceled() and not task.cancelling():
            task.cancel()
    return [] if task.cancelled() else task.result()


class ClusterCollector:
    def __init__(self, supervisor: Supervisor, max_failure_rate: float) -> None:
        self._supervisor, self._max_failure_rate = supervisor, max_failure_rate

    async def open(self) -> Spaces | None:
        return (await self._on_each_rank("open"))[0]

    async def collect(self, policy: PublishedWeights | None, step: int, draw: int) -> list[Group]:
        return await self._rollout(policy, "collect", step, draw)

    async def evaluate(self, policy: PublishedWeights) -> list[Group]:
        return await self._rollout(policy, "evaluate")

    async def _rollout(self, *arguments: Any) -> list[Group]:
        groups = [group for share in await self._on_each_rank("run", *arguments) for group in share]
        scores = [episode.score for group in groups for episode in group if episode.role is None]
        limit_failures(scores, len(scores), self._max_failure_rate)
        return groups

    async def _on_each_rank(self, method: str, *arguments: Any) -> list[Any]:
        """Calls each rollout worker, and retries lost ones. Results depend only on the arguments, so retries match."""
        supervisor = self._supervisor

        def begin(rank: int) -> Handle:
            helpers = supervisor.members("env") or supervisor.members("reward")
            return Handle([supervisor.members("rollout")[rank]], method, helpers, *arguments)

        async def finish(rank: int) -> Any:
            while True:
                try:
                    return (await handles[rank])[0]
                except WorkerLostError as lost:
                    supervisor.recover(lost)
                    handles[rank] = begin(rank)

        handles = list(map(begin, range(len(supervisor.members("rollout")))))
        tasks = [asyncio.create_task(finish(rank)) for rank in range(len(handles))]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task, handle in zip(tasks, handles, strict=True):
                task.cancel()
                handle.cancel()


Snapshot = TypeVar("Snapshot")


class RunAhead(Generic[Snapshot]):
    """Asynchronous training: a collector that generates later steps' rollouts while the learner updates.

    A batch always uses the weights from `max_staleness` steps before its own, however fast either side is.
    The inner collector must have handed its work to other processes by its first `await`.
    """

    def __init__(self, collector: Collector[Snapshot], phase_at: Callable[[int], Phase]) -> None:
        self._collector, self._phase_at = collector, phase_at
        self._pending: dict[int, tuple[int, asyncio.Task[list[Group]]]] = {}

    async def collect(self, policy: Snapshot | None, step: int, draw: int) -> list[Group]:
        if draw:
            return await self._collector.collect(policy, step, draw)
        phase = self._phase_at(step)
        for later in range(step, min(step + phase.loop.max_staleness, phase.last_step) + 1):
            if later not in self._pending:
                self._pending[later] = later - step, asyncio.create_task(self._collector.collect(policy, later, 0))
        await asyncio.sleep(0)  # start the tasks now, since the update blocks the event loop
        staleness, batch = self._pending.pop(step)
        return [tuple(replace(episode, staleness=staleness) for episode in group) for group in await batch]

    async def evaluate(self, policy: Snapshot) -> list[Group]:
        return await self._collector.evaluate(policy)

    def cancel_pending(self) -> None:
        """Cancels and discards the batches that were started ahead."""
        while self._pending:
            _, (_, batch) = self._pending.popitem()
            if not batch.cancel() and not batch.cancelled():
                batch.exception()  # mark it as retrieved, or asyncio logs it
