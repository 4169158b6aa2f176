"""`Channel`: a named, bounded queue between any processes of a cluster."""

import asyncio
from collections import deque
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from sapwood.cluster.runtime.serialization import Packed, pack
from sapwood.core.errors import InputError, SapwoodError

DEADLINE_SECONDS = 1800.0
_GRACE_SECONDS = 60.0


class _Queue:
    """The channel's actor. It owns the payloads in the object store, so they outlive senders, and queues references."""

    def __init__(self, maxsize: int) -> None:
        self._maxsize = maxsize
        self._items: deque[tuple[float, Any]] = deque()
        self._changed = asyncio.Condition()

    async def _until(self, holds: Callable[[], bool], seconds: float) -> bool:
        try:
            async with asyncio.timeout(seconds):
                return await self._changed.wait_for(holds)
        except TimeoutError:
            return False

    async def put(self, item: Packed, weight: float, seconds: float) -> bool | None:
        import ray

        async with self._changed:
            if not await self._until(lambda: len(self._items) < self._maxsize, seconds):
                return None
            self._items.append((weight, ray.put(item)))
            self._changed.notify_all()
            return True

    async def take(self, weight: float, seconds: float) -> list[Any] | None:
        def count() -> int:
            totals = enumerate(accumulate(own for own, _ in self._items), start=1)
            return next((n for n, total in totals if total >= weight or n == self._maxsize), 0)

        async with self._changed:
            if not await self._until(lambda: bool(count()), seconds):
                return None
            self._changed.notify_all()
            return [self._items.popleft()[1] for _ in range(count())]

    async def size(self, seconds: float) -> int:
        return len(self._items)


class Channel:
    """Make it with `create`, and pass it to workers or let them `connect` to it. A `TimeoutError` loses no item."""

    def __init__(self, name: str, actor: Any) -> None:
        self.name, self._actor = name, actor

    @classmethod
    def create(cls, name: str, maxsize: int = 64) -> "Channel":
        """Creates a channel that lasts until `close`, or until no process holds it."""
        if maxsize < 1:
            raise InputError(f"a channel's maxsize must be at least 1, not {maxsize}")
        queue = _ray().remote(_Queue).options(name=f"sapwood-channel-{name}", num_cpus=0, max_concurrency=100_000)
        try:
            return cls(name, queue.remote(maxsize))
        except ValueError:
            raise InputError(f"there is already a channel named {name}") from None

    @classmethod
    def connect(cls, name: str) -> "Channel":
        ray = _ray()
        try:
            return cls(name, ray.get_actor(f"sapwood-channel-{name}"))
        except ValueError:
            raise InputError(f"there is no channel named {name}") from None

    def put(self, item: Any, weight: float = 1.0, timeout: float = DEADLINE_SECONDS) -> None:
        """Waits while the channel is full."""
        if not weight >= 0:
            raise InputError(f"an item's weight must be 0 or more, not {weight}")
        self._call("put", "stayed full", timeout, pack(item), weight)

    def get(self, timeout: float = DEADLINE_SECONDS) -> Any:
        """Removes and returns the oldest item. Its tensors are on the CPU."""
        return self.get_batch(0, timeout)[0]

    def get_batch(self, weight: float, timeout: float = DEADLINE_SECONDS) -> list[Any]:
        """The fewest oldest items whose weights sum to at least `weight`, or every item if the channel fills first."""
        references = self._call("take", "had too little in it", timeout, weight)
        return [item.open() for item in _ray().get(references, timeout=DEADLINE_SECONDS)]

    def qsize(self) -> int:
        return self._call("size", "", 0)

    def close(self) -> None:
        _ray().kill(self._actor)

    def _call(self, method: str, trouble: str, seconds: float, *arguments: Any) -> Any:
        ray = _ray()
        try:
            reply = ray.get(getattr(self._actor, method).remote(*arguments, seconds), timeout=seconds + _GRACE_SECONDS)
        except ray.exceptions.RayError:
            raise SapwoodError(f"the channel {self.name} is closed, or its process has gone") from None
        if reply is None:
            raise TimeoutError(f"the channel {self.name} {trouble} for {seconds:g} s")
        return reply


def _ray() -> Any:
    """The `ray` module, which must be connected already. Otherwise Ray would start a cluster implicitly."""
    import ray

    if not ray.is_initialized():
        raise InputError("a channel needs an open sapwood.Cluster")
    return ray
