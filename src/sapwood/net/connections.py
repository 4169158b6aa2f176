"""Closes the connections of clients that have stalled, and limits how many a server holds."""

import asyncio
import json
import resource
from dataclasses import dataclass
from typing import Any

from starlette.types import Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

MIN_BODY_BYTES = 10_000
"""A body has stalled if less than this arrives in `stall_seconds`."""
_TICKS = 10
"""Time is counted in the event loop's own ticks, so a client isn't blamed while an update blocks the loop."""
_READER_PATIENCE = 20
"""How many times longer a trusted client may leave a reply unread."""


@dataclass(frozen=True)
class ConnectionLimits:
    stall_seconds: float = 30.0
    max_connections: int = 4096

    @property
    def capacity(self) -> int:
        """`max_connections`, or fewer if they would take over three quarters of the process's open files."""
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return self.max_connections if files == resource.RLIM_INFINITY else min(self.max_connections, files * 3 // 4)


class LimitedConnection(H11Protocol):
    """Only the time spent waiting for the client counts, so a slow reply or a long stream is never cut off.

    A connection is trusted once a POST on it has succeeded, which takes the server's key. It may then lie idle.
    """

    def __init__(self, limits: ConnectionLimits, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._limits, self._app, self.app = limits, self.app, self._run_app
        self.is_trusted = False
        self.stalled_ticks = 0
        self._received = self._unsent = 0

    async def _run_app(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watched_send(message: Message) -> None:
            self.is_trusted |= scope["method"] == "POST" and 200 <= message.get("status", 0) < 300
            await send(message)  # it waits for a client that has yet to read what came before
            self.stalled_ticks = 0

        self._note_progress()
        await self._app(scope, receive, watched_send)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._schedule_tick()
        if len(self.connections) > (capacity := self._limits.capacity):
            self._make_room(capacity)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        if self._received >= MIN_BODY_BYTES and not self.is_between_requests:
            self._note_progress()
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._note_progress()
        super().on_response_complete()

    @property
    def is_between_requests(self) -> bool:
        """Also true while a request's head arrives, and while the body of a refused request is discarded."""
        return self.cycle is None or self.cycle.response_complete

    def drop(self) -> None:
        self.connections.discard(self)
        self.transport.abort()

    def _note_progress(self) -> None:
        self.stalled_ticks = self._received = 0

    def _schedule_tick(self) -> None:
        self._timer = self.loop.call_later(self._limits.stall_seconds / _TICKS, self._tick)

    def _tick(self) -> None:
        unsent, allowed = self.transport.get_write_buffer_size(), _TICKS
        if unsent:
            is_stalled = unsent == self._unsent
            allowed *= _READER_PATIENCE if self.is_trusted else 1
        elif self.is_between_requests:
            is_stalled = self._received > 0 or not self.is_trusted
        else:
            is_stalled = self.cycle.more_body and self.transport.is_reading()
        self._unsent, self.stalled_ticks = unsent, self.stalled_ticks + 1 if is_stalled else 0
        if self.stalled_ticks > allowed:
            self.drop()
        else:
            self._schedule_tick()

    def _make_room(self, capacity: int) -> None:
        """Drops the idlest connection, so that strangers' sockets can't keep clients out. With none idle, refuses."""
        others = (other for other in self.connections if isinstance(other, LimitedConnection) and other is not self)
        idle = [other for other in others if other.is_between_requests and not other.is_sending_to_client]
        if idle:
            max(idle, key=lambda other: (not other.is_trusted, other.stalled_ticks)).drop()
        else:
            self._refuse(capacity)

    def _refuse(self, capacity: int) -> None:
        message = f"the server is answering {capacity} connections, which is its limit"
        body = json.dumps({"error": {"message": message, "type": "server_error", "param": None, "code": None}})
        headers = (
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\nRetry-After: 1\r\nConnection: close"
        )
        self.transport.write(f"HTTP/1.1 503 Service Unavailable\r\n{headers}\r\n\r\n{body}".encode())
        self.connections.discard(self)
        self.transport.close()

    @property
    def is_sending_to_client(self) -> bool:
        """Whether a trusted client has yet to get the end of its reply."""
        return self.is_trusted and self.transport.get_write_buffer_size() > 0
