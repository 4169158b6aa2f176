"""The agent loop: ask the model, run the tools that it calls, show it the results, and go on until it is done."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.chat.tools import Tool, call
from sapwood.core.errors import InputError, suggest
from sapwood.core.records import Message

Ask = Callable[[Sequence[Message]], Awaitable[Message]]
"""From a chat to the assistant's next message, in OpenAI's shape."""


@dataclass(frozen=True)
class Transcript:
    """With neither `result` nor `answer`, the turns ran out."""

    messages: Sequence[Message]
    turns: int
    failed_calls: int
    """Those that were malformed, were refused or timed out."""
    result: Mapping[str, Any] | None = None
    """What a tool returned, if it held a `reward`."""
    answer: str | None = None
    """The reply that called no tool."""


@dataclass(frozen=True)
class _Failure:
    error: str


async def run_tool_loop(
    messages: Sequence[Message],
    tools: Sequence[Tool],
    ask: Ask,
    *,
    context: Any,
    max_turns: int,
    may_answer: bool,
    timeout_seconds: float | None = None,
) -> Transcript:
    """One turn's calls run side by side. Of several results with a reward the first counts, as a guess."""
    chat, by_name, failed = list(messages), {tool.name: tool for tool in tools}, 0
    for turn in range(1, max_turns + 1):
        chat.append(reply := await ask(chat))
        calls = reply.get("tool_calls") or ()
        if not calls and may_answer and not reply.get("has_broken_call"):
            return Transcript(chat, turn, failed, answer=reply["content"])
        if not calls:
            failed += 1
            chat.append({"role": "user", "content": "That was not a whole, valid tool call. Call a tool."})
        results = await asyncio.gather(*(_run(made["function"], by_name, context, timeout_seconds) for made in calls))
        for made, result in zip(calls, results, strict=True):
            if isinstance(result, Mapping) and "reward" in result:
                return Transcript(chat, turn, failed, result=result)
            failed += isinstance(result, _Failure)
            shown = vars(result) if isinstance(result, _Failure) else result
            text = shown if isinstance(shown, str) else json.dumps(shown, default=str, ensure_ascii=False)
            chat.append({"role": "tool", "tool_call_id": made.get("id"), "content": text})
    return Transcript(chat, max_turns, failed)


async def _run(function: Mapping[str, str], tools: Mapping[str, Tool], context: Any, seconds: float | None) -> Any:
    """A call that doesn't fit runs nothing. The model is told that, or of a timeout, or of a tool's `InputError`."""
    if (chosen := tools.get(function["name"])) is None:
        return _Failure(f"there is no tool {function['name']}. {suggest(function['name'], tools)}")
    try:
        keywords = chosen.keywords(json.loads(function["arguments"]), context)
    except ValueError as error:
        return _Failure(f"bad arguments: {error}")
    try:
        return await asyncio.wait_for(call(chosen.handler, **keywords), seconds)
    except TimeoutError:
        return _Failure(f"{chosen.name} took too long")
    except InputError as error:
        return _Failure(str(error))
