"""`Answer`: the HTTP response to an inference request, whole or as server-sent events."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass

from fastapi import Response
from starlette.types import Receive, Scope, Send

from sapwood.api.body import Json
from sapwood.core.errors import SapwoodError
from sapwood.net.server import ApiError

STREAM_ERROR = "sapwood.error"
"""A key of the ASGI message that ends a failed stream. It holds the `ApiError`, which the status came too early for."""


@dataclass(frozen=True)
class Chunk:
    text: str
    is_last: bool = False
    """It ends the response in the same write, since a client may hang up as soon as it has read the last event."""


def server_sent(events: Iterable[Json]) -> str:
    """An event that has a `type` is named after it."""
    return "".join(f"event: {x.get('type')}\n" * ("type" in x) + f"data: {json.dumps(x)}\n\n" for x in events)


class Answer(Response):
    """Sends its status after the first token, so a bad request is a 400 even if streamed. A disconnect cancels it."""

    def __init__(self, chunks: AsyncGenerator[Chunk], stream: bool, failure: Callable[[ApiError], str]) -> None:
        """Unless `stream`, the one chunk is the body. `failure` gives the text that ends a stream after an error."""
        super().__init__()
        self._chunks, self._stream, self._failure = chunks, stream, failure

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._answer(scope, receive, send))
        disconnect = asyncio.ensure_future(receive())  # the body has been read, so only a disconnect can come
        try:
            await asyncio.wait([work, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            disconnect.cancel()
            await asyncio.wait([work, disconnect])
        if not work.cancelled():
            work.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        def body(text: str, more: bool) -> Json:
            return {"type": "http.response.body", "body": text.encode(), "more_body": more}

        async with aclosing(self._chunks) as chunks:
            chunk = await anext(chunks)
            if not self._stream:
                return await Response(chunk.text, media_type="application/json")(scope, receive, send)
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            while not chunk.is_last:
                await send(body(chunk.text, more=True))
                try:
                    chunk = await anext(chunks)
                except Exception as error:
                    refusal = ApiError.of(error)
                    await send(body(self._failure(refusal), more=False) | {STREAM_ERROR: refusal})
                    if isinstance(error, SapwoodError):
                        return None
                    raise
            return await send(body(chunk.text, more=False))
