"""Work that a client submits and then polls for, and the order in which one model's work runs."""

import asyncio
import json
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

from fastapi import Response

from sapwood.core.errors import InputError, SapwoodError
from sapwood.net.server import ApiError

log = logging.getLogger(__name__)

POLL_SECONDS = 30
"""How long a long poll waits. Tinker's client times out after 45 s."""
KEEP_SECONDS = 600
UNPOLLED_SECONDS = 60
"""A sample that is not polled for this long is dropped, finished or not. Its client would submit it again."""
GAP_SECONDS = 10

Result = bytes | Mapping[str, Any]
"""Protobuf, or JSON."""
Work = Callable[[], Awaitable[Result]]


@dataclass
class _Future:
    task: asyncio.Task[Result]
    is_sample: bool
    expires: float = math.inf

    def keep_alive(self) -> None:
        if self.is_sample:
            self.expires = monotonic() + UNPOLLED_SECONDS


class Futures:
    """Futures by request id. Ids come from the client's sequence numbers, so a retry finds its first try's future."""

    def __init__(self) -> None:
        self._futures: dict[str, _Future] = {}

    def submit(self, request_id: str, work: Work, is_sample: bool = False) -> dict[str, Any]:
        if request_id not in self._futures:
            self._futures[request_id] = _Future(asyncio.create_task(_outcome(work)), is_sample)
        self._futures[request_id].keep_alive()
        return {"request_id": request_id}

    def cancel_sample(self, request_id: str) -> None:
        if (future := self._futures.get(request_id)) and future.is_sample:
            self._futures.pop(request_id).task.cancel()

    async def retrieve(self, request_id: str) -> Response:
        if future := self._futures.get(request_id):
            future.keep_alive()
            await asyncio.wait([future.task], timeout=POLL_SECONDS)
        if not future or future.task.cancelled():
            raise ApiError(410, "this result has expired, or the service has restarted")
        if not future.task.done():
            return _json({"type": "try_again", "request_id": request_id, "queue_state": "active"}, 408)
        result = future.task.result()
        return Response(result, media_type="application/x-protobuf") if isinstance(result, bytes) else _json(result)

    def sweep(self) -> None:
        now = monotonic()
        for request_id, future in list(self._futures.items()):
            if future.expires <= now:
                self._futures.pop(request_id).task.cancel()
            elif future.task.done():
                future.expires = min(future.expires, now + KEEP_SECONDS)


async def _outcome(work: Work) -> Result:
    """Returns a failure as a result, since the client would retry an HTTP error forever."""
    try:
        return await work()
    except Exception as error:
        if not isinstance(error, SapwoodError):
            log.exception("A Tinker request failed")
        api_error = ApiError.of(error)
        return {"error": str(api_error), "category": "user" if api_error.status < 500 else "server"}


def _json(content: Mapping[str, Any], status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


class OperationQueue:
    """Runs one model's operations one at a time, in the order of their sequence numbers, which start at 1.

    A rejected submission still uses up its number, so a missing number is skipped after `GAP_SECONDS`.
    """

    def __init__(self) -> None:
        self._next = 1
        self._is_busy = False
        self._active: set[int] = set()
        self._advanced = asyncio.Event()

    @asynccontextmanager
    async def turn(self, number: int) -> AsyncIterator[None]:
        deadline = monotonic() + GAP_SECONDS
        self._active.add(number)
        try:
            while self._is_busy or number > min(self._active) or (number > self._next and monotonic() < deadline):
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._advanced.wait(), GAP_SECONDS / 10)
            if number < self._next:
                raise InputError(f"operation {number} has already run or came too late: the next is {self._next}")
            self._next, self._is_busy = number + 1, True
            try:
                yield
            finally:
                self._is_busy = False
        finally:
            self._active.remove(number)
            self._advanced.set()
            self._advanced = asyncio.Event()
