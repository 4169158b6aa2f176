"""One choice of a reply, in OpenAI's shapes."""

import secrets
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from sapwood.api.generation import Delta
from sapwood.chat.template import ChatTemplate
from sapwood.core.records import Token

Json = dict[str, Any]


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
