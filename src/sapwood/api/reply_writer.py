"""`ReplyWriter`: the base for writing the chat path's reply in another dialect, whole or as a stream of events."""

import json
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Literal

from fastapi import Request

from sapwood.api.answer import Answer, Chunk, server_sent
from sapwood.api.body import Json
from sapwood.api.generation import Delta, ModelHost, chat_prompt, generate
from sapwood.api.translation import TranslatedRequest
from sapwood.chat.turn import ToolCall
from sapwood.core.records import Sample
from sapwood.net.server import ApiError

Kind = Literal["reasoning", "content"]


def arguments_of(call: ToolCall) -> Json | None:
    """None unless they are an object in strict JSON. A model may write a list, or NaN."""
    try:
        arguments = json.loads(call.arguments)
        json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


class ReplyWriter(ABC):
    """Turns one reply's deltas into a dialect's events, and builds the `whole` reply from the same steps."""

    whole: Json

    def __init__(self, body: TranslatedRequest) -> None:
        self.request = body.chat_request()
        self._open: Kind | None = None
        self._has_content = False

    def answer(self, host: ModelHost, request: Request) -> Answer:
        return Answer(self._chunks(host, request), self.request.stream, lambda error: server_sent(self.fail(error)))

    async def _chunks(self, host: ModelHost, request: Request) -> AsyncGenerator[Chunk]:
        async with host.responder(request, self.request.model, 1) as self.responder:
            self.prompt = await chat_prompt(self.responder, self.request)
            text = server_sent(self.start())
            async with aclosing(generate(self.responder, [self.prompt], self.request, None)) as deltas:
                async for delta in deltas:
                    text += server_sent(self._events(delta))
                    if delta.sample is None:
                        yield Chunk(text)
                        text = ""
        yield Chunk(text if self.request.stream else json.dumps(self.whole), is_last=True)

    def _events(self, delta: Delta) -> Iterator[Json]:
        reply = delta.reply
        # A reply that says nothing still has a text, since programs read one without looking.
        is_blank = delta.sample is not None and not (self._has_content or reply.tool_calls)
        if reply.reasoning:
            yield from self._write("reasoning", reply.reasoning)
        if reply.content or is_blank:
            self._has_content = True
            yield from self._write("content", reply.content)
        if delta.sample is not None:
            if self._open:
                yield from self.close(self._open, is_cut_off=delta.sample.stop_reason == "length")
            for call in reply.tool_calls:
                yield from self.call(call)
            yield from self.finish(delta.sample)

    def _write(self, kind: Kind, text: str) -> Iterator[Json]:
        if kind != self._open:
            if self._open:
                yield from self.close(self._open, is_cut_off=False)
            self._open = kind
            yield from self.open(kind)
        if text:
            yield from self.extend(kind, text)

    def reasoning_tokens(self, sample: Sample) -> int:
        """The sampled tokens up to the end of the mark that closes the thought."""
        reader, decode, tokens = self.prompt.reader, self.responder.template.decode, sample.tokens
        if (marks := reader.thinking) is None or not reader.read(sample.text).reasoning:
            return 0
        return bisect_left(range(len(tokens)), True, key=lambda count: marks.close in decode(tokens[:count]))

    @abstractmethod
    def start(self) -> Iterator[Json]: ...

    @abstractmethod
    def open(self, kind: Kind) -> Iterator[Json]: ...

    @abstractmethod
    def extend(self, kind: Kind, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def close(self, kind: Kind, is_cut_off: bool) -> Iterator[Json]: ...

    @abstractmethod
    def call(self, call: ToolCall) -> Iterator[Json]: ...

    @abstractmethod
    def finish(self, sample: Sample) -> Iterator[Json]: ...

    @abstractmethod
    def fail(self, error: ApiError) -> Iterator[Json]: ...
