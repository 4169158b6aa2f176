"""The replies of OpenAI's two completion routes."""

import json
import secrets
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from itertools import accumulate

from fastapi import Request

from sapwood.api.answer import Answer, Chunk, server_sent
from sapwood.api.body import Json
from sapwood.api.generation import Delta, ModelHost, Responder, chat_prompt, generate, in_prompt_thread
from sapwood.api.openai_requests import MAX_N, ChatRequest, CompletionRequest
from sapwood.chat.prompt import Prompt
from sapwood.chat.template import ChatTemplate
from sapwood.core.errors import InputError
from sapwood.core.records import Token

_DONE = "data: [DONE]\n\n"


def complete(host: ModelHost, request: Request, body: ChatRequest | CompletionRequest) -> Answer:
    return Answer(_chunks(host, request, body), body.stream, lambda error: server_sent([error.body]) + _DONE)


async def _chunks(host: ModelHost, request: Request, body: ChatRequest | CompletionRequest) -> AsyncGenerator[Chunk]:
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
                    yield Chunk(server_sent([head | {"choices": [choice]}]))
                else:
                    choices.append(choice)
    read = sum(len(prompt.tokens) for prompt in prompts)
    usage = {"prompt_tokens": read, "completion_tokens": sampled, "total_tokens": read + sampled}
    whole = head | {"choices": sorted(choices, key=lambda choice: choice["index"]), "usage": usage}
    ending = server_sent([whole] * body.stream_options.include_usage) + _DONE if body.stream else json.dumps(whole)
    yield Chunk(ending, is_last=True)


async def _prompts(responder: Responder, body: ChatRequest | CompletionRequest) -> tuple[list[Prompt], int | None]:
    """The request's prompts, and how many top log-probs to return for each token, or None for no log-probs."""
    if isinstance(body, ChatRequest):
        return [await chat_prompt(responder, body)], body.top_logprobs if body.logprobs else None
    prompts = []
    for given in body.prompts():
        tokens = await in_prompt_thread(responder.template.encode_text, given) if isinstance(given, str) else given
        prompts.append(Prompt(({"role": "user", "content": str(given)},), tokens, is_chat=False))
    return prompts, body.logprobs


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
