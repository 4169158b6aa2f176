"""The OpenAI-compatible routes. The service mounts them over its models, and a run over its episodes."""

import asyncio
import json
import re
import secrets
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing
from itertools import accumulate
from typing import Any, Protocol

from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from sapwood.api.generation import Delta, Responder, generate, in_prompt_thread
from sapwood.api.openai_requests import MAX_N, ChatRequest, CompletionRequest
from sapwood.chat.prompt import Prompt
from sapwood.chat.template import ChatTemplate
from sapwood.core.errors import InputError, SapwoodError
from sapwood.core.records import Token
from sapwood.net.server import ApiError

Json = dict[str, Any]
_ROUTES = re.compile(r"/v1/(chat/completions/?|completions/?|models(/.*)?)")


class ModelHost(Protocol):
    def model_names(self, request: Request) -> Sequence[str]: ...

    def require_model(self, request: Request, name: str) -> None:
        """Raises unless `responder` takes this name, as it may take one that isn't listed. It loads no model."""

    def responder(self, request: Request, model: str | None, samples: int) -> AbstractAsyncContextManager[Responder]:
        """A context that lasts as long as the request. If the client disconnects, the task inside is cancelled."""


def openai_routes(host: ModelHost) -> APIRouter:
    router = APIRouter(tags=["inference"])

    @router.post("/v1/chat/completions")
    async def create_chat_completion(body: ChatRequest, request: Request) -> Response:
        return _Completion(_replies(host, request, body), body.stream)

    @router.post("/v1/completions")
    async def create_completion(body: CompletionRequest, request: Request) -> Response:
        return _Completion(_replies(host, request, body), body.stream)

    @router.get("/v1/models")
    def list_models(request: Request) -> Json:
        return {"object": "list", "data": [_model(name) for name in host.model_names(request)]}

    @router.get("/v1/models/{name:path}")
    def get_model(name: str, request: Request) -> Json:
        host.require_model(request, name)
        return _model(name)

    return router


def refuse_other_routes(path: str) -> None:
    """For a server's guard, which runs before a body is read: the routes for files and audio aren't sent JSON."""
    if path.startswith("/v1/") and not _ROUTES.fullmatch(path):
        supported = "POST /v1/chat/completions, POST /v1/completions and GET /v1/models"
        raise ApiError(
            404, f"Sapwood doesn't support {path[:100]}. Of OpenAI's API, it has {supported}.", "unknown_url"
        )


def _model(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "sapwood"}


async def _replies(host: ModelHost, request: Request, body: ChatRequest | CompletionRequest) -> AsyncGenerator[Json]:
    """The chunks of a stream, or else one whole reply."""
    is_chat = isinstance(body, ChatRequest)
    samples = body.n * (1 if isinstance(body, ChatRequest) else len(body.prompts()))
    async with host.responder(request, body.model, samples) as responder:
        if samples > MAX_N:
            raise InputError(f"n times the number of prompts is {samples}, and the limit is {MAX_N}")
        prompts, top = await _prompts(responder, body)
        head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": "chat.completion" + ".chunk" * body.stream if is_chat else "text_completion",
            "created": int(time.time()),
            "model": responder.name,
        }
        choices, sent, sampled = list[Json](), dict[int, int](), 0
        async with aclosing(generate(responder, prompts, body, top)) as deltas:
            async for delta in deltas:
                if is_chat:
                    first = delta.index not in sent
                    choice = chat_choice(delta, responder.template, stream=body.stream, first=first, top=top)
                else:
                    choice = text_choice(delta, responder.template, offset=sent.get(delta.index, 0), top=top)
                sent[delta.index] = sent.get(delta.index, 0) + len(delta.reply.content)
                sampled += len(delta.sample.tokens) if delta.sample else 0
                if body.stream:
                    yield head | {"choices": [choice]}
                else:
                    choices.append(choice)
    read = sum(len(prompt.tokens) for prompt in prompts)
    if not body.stream or body.stream_options.include_usage:
        usage = {"prompt_tokens": read, "completion_tokens": sampled, "total_tokens": read + sampled}
        yield head | {"choices": sorted(choices, key=lambda choice: choice["index"]), "usage": usage}


async def _prompts(responder: Responder, body: ChatRequest | CompletionRequest) -> tuple[list[Prompt], int | None]:
    """The request's prompts, and how many top log-probs to return for each token, or None for no log-probs."""
    if isinstance(body, ChatRequest):
        turn = await in_prompt_thread(body.turn)
        return [await responder.prepare(turn)], body.top_logprobs if body.logprobs else None
    prompts = []
    for given in body.prompts():
        tokens = await in_prompt_thread(responder.template.encode_text, given) if isinstance(given, str) else given
        prompts.append(Prompt(({"role": "user", "content": str(given)},), tokens, is_chat=False))
    return prompts, body.logprobs


class _Completion(Response):
    """Sends its status after the first token, so a bad request is a 400 even if streamed. A disconnect cancels it."""

    def __init__(self, replies: AsyncGenerator[Json], stream: bool) -> None:
        super().__init__()
        self._replies, self._stream = replies, stream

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
        async def event(data: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": more})

        async with aclosing(self._replies) as replies:
            first = json.dumps(await anext(replies))
            if not self._stream:
                return await Response(first, media_type="application/json")(scope, receive, send)
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await event(first)
            try:
                async for reply in replies:
                    await event(json.dumps(reply))
            except SapwoodError as error:
                await event(json.dumps(ApiError.of(error).body))
            return await event("[DONE]", more=False)


def chat_choice(delta: Delta, template: ChatTemplate, *, stream: bool, first: bool, top: int | None) -> Json:
    message = delta.reply.message()
    if not first:
        del message["role"]
    for number, call in enumerate(message.get("tool_calls", ())):
        call |= {"id": secrets.token_hex(5)[:9]} | ({"index": number} if stream else {})  # the length Mistral needs

    def entry(token: int, logprob: float) -> Json:
        text = template.piece(token)
        return {"token": text, "logprob": logprob, "bytes": None if "\ufffd" in text else list(text.encode())}

    entries = (entry(t.id, t.logprob) | {"top_logprobs": [entry(*x) for x in t.top[:top]]} for t in delta.tokens)
    return {
        "index": delta.index,
        "delta" if stream else "message": message,
        "logprobs": None if top is None else {"content": list(entries)},
        "finish_reason": _finish_reason(delta),
    }


def text_choice(delta: Delta, template: ChatTemplate, *, offset: int, top: int | None) -> Json:
    """`offset` is the length of the text that earlier chunks held."""
    return {
        "index": delta.index,
        "text": delta.reply.content,
        "logprobs": None if top is None else _text_logprobs(delta.tokens, template, offset, top),
        "finish_reason": _finish_reason(delta),
    }


def _text_logprobs(tokens: Sequence[Token], template: ChatTemplate, offset: int, top: int) -> Json:
    texts = [template.piece(token.id) for token in tokens]
    return {
        "tokens": texts,
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [{template.piece(i): value for i, value in reversed(token.top[:top])} for token in tokens],
        "text_offset": list(accumulate(map(len, texts), initial=offset))[:-1],
    }


def _finish_reason(delta: Delta) -> str | None:
    if delta.sample is None:
        return None
    return "tool_calls" if delta.reply.tool_calls and delta.sample.stop_reason == "stop" else delta.sample.stop_reason
