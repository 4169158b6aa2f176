"""`RunAhead`: asynchronous training, as a collector that plays later steps' batches while the learner updates."""

import asyncio
from dataclasses import replace
from typing import Generic, TypeVar

from sapwood.config.sections import LoopConfig
from sapwood.core.protocols import Collector
from sapwood.core.records import Group

Snapshot = TypeVar("Snapshot")


class RunAhead(Generic[Snapshot]):
    """A batch is played by the weights of `max_staleness` steps before its own, however fast either side is.

    The inner collector must have handed its work to other processes by its first `await`.
    """

    def __init__(self, collector: Collector[Snapshot], config: LoopConfig) -> None:
        self._collector, self._config = collector, config
        self._begun: dict[int, tuple[int, asyncio.Task[list[Group]]]] = {}

    async def collect(self, policy: Snapshot, step: int, draw: int) -> list[Group]:
        if draw:
            return await self._collector.collect(policy, step, draw)
        for later in range(step, min(step + self._config.max_staleness, self._config.iterations) + 1):
            if later not in self._begun:
                self._begun[later] = later - step, asyncio.create_task(self._collector.collect(policy, later, 0))
        await asyncio.sleep(0)  # they start now, since an update gives no task a turn
        staleness, batch = self._begun.pop(step)
        return [tuple(replace(episode, staleness=staleness) for episode in group) for group in await batch]

    async def evaluate(self, policy: Snapshot) -> list[Group]:
        return await self._collector.evaluate(policy)

    def forget(self) -> None:
        """Drops the batches that were begun."""
        while self._begun:
            _, (_, batch) = self._begun.popitem()
            if not batch.cancel() and not batch.cancelled():
                batch.exception()  # or asyncio logs it
