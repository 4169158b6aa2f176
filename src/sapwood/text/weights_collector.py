"""`WeightsCollector`: for a cluster or a remote engine, where the policy arrives as bare weights."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

from sapwood.core.protocols import Sampler
from sapwood.core.records import Group
from sapwood.text.collector import TextCollector


class WeightsCollector:
    """`serving` turns the weights into a sampler for the duration of one batch."""

    def __init__(self, inner: TextCollector, serving: Callable[[Any], AbstractAsyncContextManager[Sampler]]) -> None:
        self._inner, self._serving = inner, serving

    async def collect(self, policy: object, step: int, draw: int) -> list[Group]:
        if policy is None:
            return await self._inner.collect(None, step, draw)
        async with self._serving(policy) as sampler:
            return await self._inner.collect(sampler, step, draw)

    async def evaluate(self, policy: object) -> list[Group]:
        async with self._serving(policy) as sampler:
            return await self._inner.evaluate(sampler)
