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
"""The client gives up on a poll after 45."""
KEEP_SECONDS = 600
UNPOLLED_SECONDS = 60
"""A sample that nobody has asked after for so long is dropped, done or not. Its client would submit it again."""
GAP_SECONDS = 10

Result = bytes | Mapping[str, Any]
"""Protobuf, or JSON."""
Work = Callable[[], Awaitable[Result]]


@dataclass
class _Future:
    task: asyncio.Task[Result]
    is_sample: bool
    expires: float = math.inf

    def note_interest(self) -> None:
        if self.is_sample:
            self.expires = monotonic() + UNPOLLED_SECONDS


class Futures:
    """A request's id is made from the client's own numbering, so a retried one finds the future of its first try."""

    def __init__(self) -> None:
        self._futures: dict[str, _Future] = {}

    def submit(self, request_id: str, work: Work, is_sample: bool = False) -> dict[str, Any]:
        if request_id not in self._futures:
            self._futures[request_id] = _Future(asyncio.create_task(_outcome(work)), is_sample)
        self._futures[request_id].note_interest()
        return {"request_id": request_id}

    def cancel_sample(self, request_id: str) -> None:
        if (future := self._futures.get(request_id)) and future.is_sample:
            self._futures.pop(request_id).task.cancel()

    async def retrieve(self, request_id: str) -> Response:
        if future := self._futures.get(request_id):
            future.note_interest()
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
    """A failure is a result too. Sent as an HTTP error, it would be polled for again without end."""
    try:
        return await work()
    except Exception as error:
        if not isinstance(error, SapwoodError):
            log.exception("A Tinker request failed")
        told = ApiError.of(error)
        return {"error": str(told), "category": "user" if told.status < 500 else "server"}


def _json(content: Mapping[str, Any], status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


class OperationQueue:
    """Runs one model's operations one at a time, by their numbers, which start at 1.

    A submission that was refused has still used up its number. So one that is missing is waited for only so long.
    """

    def __init__(self) -> None:
        self._next = 1
        self._is_busy = False
        self._present: set[int] = set()
        self._moved = asyncio.Event()

    @asynccontextmanager
    async def turn(self, number: int) -> AsyncIterator[None]:
        deadline = monotonic() + GAP_SECONDS
        self._present.add(number)
        try:
            while self._is_busy or number > min(self._present) or (number > self._next and monotonic() < deadline):
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._moved.wait(), GAP_SECONDS / 10)
            if number < self._next:
                raise InputError(f"operation {number} has already run or came too late: the next is {self._next}")
            self._next, self._is_busy = number + 1, True
            try:
                yield
            finally:
                self._is_busy = False
        finally:
            self._present.remove(number)
            self._moved.set()
            self._moved = asyncio.Event()
