"""An episode's calls to the model, joined into the one chat that a reward reads."""

from collections.abc import Sequence
from itertools import pairwise, takewhile
from typing import Any

from sapwood.chat.reader import ReplyReader
from sapwood.chat.template import ChatTemplate
from sapwood.core.completion import Completion, answer_of
from sapwood.core.images import FIRST_IMAGE_ID
from sapwood.core.records import Call, Message

OPENING_TOKENS = 16
"""Enough of a prompt's end to hold the mark that opens a thought."""


def turns_of(calls: Sequence[Call], template: ChatTemplate, result: str, may_call_tools: bool) -> list[Message]:
    """All that followed the first call's messages. It ends with `result`, as a further reply if no call gave that.

    A call that doesn't continue the chat, such as a sub-agent's, adds the messages in which it differs.
    """
    turns: list[Message] = []
    for call, following in pairwise(calls):
        shared = _shared_length(call.messages, following.messages)
        reply, added = _reply(call, template), list(following.messages[shared:])
        if shared == len(call.messages) and added and added[0]["role"] == "assistant":
            made = added.pop(0).get("tool_calls")  # as sent back they have ids, and the reply may lack its thinking
            reply = _reply(call, template, with_calls=bool(made)) | ({"tool_calls": made} if made else {})
        turns += [reply, *added]
    last, reader = calls[-1], _reader(calls[-1], template)
    sampled = last.sample.text.removeprefix(template.gap)
    whole = result if isinstance(result, Completion) and result.endswith(sampled) else reader.completion(sampled)
    is_result = answer_of(result).strip() == whole.answer.strip()
    was_read_as_text = is_result and not isinstance(result, Completion)
    reply = _reply(last, template, with_calls=may_call_tools and not was_read_as_text)
    if not turns and not reply.get("tool_calls") and template.dialect.thinking.close == "</think>":
        # With no tools, TRL leaves these tags in the text, and doesn't add one that the prompt opened.
        text = Completion(sampled, whole.thinking, whole.answer)
        reply = {"role": "assistant", "content": text}
    if is_result or answer_of(result).strip() in ("", reply["content"].strip()):
        return [*turns, reply]
    return [*turns, reply, {"role": "assistant", "content": answer_of(result)}]


def token_ids_of(calls: Sequence[Call]) -> tuple[int, ...]:
    """The tokens after the first prompt. As in TRL these include tools' results, where a prompt extends the last."""
    ids = calls[0].sample.tokens
    for call, following in pairwise(calls):
        before = (*call.prompt, *call.sample.tokens)
        ids += following.prompt[len(before) :] if following.prompt[: len(before)] == before else ()
        ids += following.sample.tokens
    return ids


def _shared_length(one: Sequence[Message], other: Sequence[Message]) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))))


def _reader(call: Call, template: ChatTemplate, with_calls: bool = False) -> ReplyReader:
    marks = template.dialect.thinking
    opened = marks.opened_by(template.decode([x for x in call.prompt[-OPENING_TOKENS:] if x < FIRST_IMAGE_ID]))
    return ReplyReader(marks, opened, template.dialect.calls if with_calls else None)


def _reply(call: Call, template: ChatTemplate, with_calls: bool = True) -> dict[str, Any]:
    return _reader(call, template, with_calls).read(call.sample.text.removeprefix(template.gap)).message()
