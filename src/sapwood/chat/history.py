"""Converts a chat's tool calls and results for a template: to its native tool format, or to plain text."""

import json
from collections.abc import Sequence
from typing import Any

from sapwood.chat.formats import FALLBACK
from sapwood.chat.turn import ToolCall, ToolSpec
from sapwood.core.records import Message


def calls_of(message: Message) -> tuple[ToolCall, ...]:
    functions = (call["function"] for call in message.get("tool_calls") or ())
    return tuple(ToolCall(f["name"], _as_json(f.get("arguments") or "{}")) for f in functions)


def parsed(arguments: str) -> Any:
    """Arguments that aren't JSON stay text."""
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments


def _as_json(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def for_own_template(messages: Sequence[Message]) -> list[Message]:
    """Templates want a call's arguments as an object, where OpenAI has a string."""

    def convert(message: Message) -> Message:
        pairs = zip(message.get("tool_calls") or (), calls_of(message), strict=True)
        calls = [given | {"function": {"name": c.name, "arguments": parsed(c.arguments)}} for given, c in pairs]
        return {**message, "tool_calls": calls} if calls else message

    return [convert(message) for message in messages]


def for_fallback(messages: Sequence[Message], tools: Sequence[ToolSpec], has_system_role: bool) -> list[Message]:
    """Tools are described in the system message, calls become the assistant's text, and results the user's.

    For a template with no system role, the system message is prepended to the next message.
    """
    plain: list[Message] = []
    for number, message in enumerate(messages):
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if number and messages[number - 1]["role"] == "tool":
                result = f"{plain.pop()['content']}\n{result}"
            message = {"role": "user", "content": result}
        elif calls := calls_of(message):
            text = "\n".join(filter(None, [message.get("content"), FALLBACK.write(calls)]))
            message = {"role": "assistant", "content": text}
        plain.append(message)
    if tools:
        listed = "\n".join(json.dumps(tool.function, ensure_ascii=False) for tool in tools)
        example = FALLBACK.write([ToolCall("NAME", "ARGUMENTS")])
        given = f"{plain.pop(0)['content']}\n\n" if plain[0]["role"] == "system" else ""
        described = f"{given}You can call these tools:\n{listed}\nWrite a call as:\n{example}"
        plain.insert(0, {"role": "system", "content": described})
    if not has_system_role and len(plain) > 1 and plain[0]["role"] == "system":
        plain[:2] = [{**plain[1], "content": f"{plain[0]['content']}\n\n{plain[1]['content']}"}]
    return plain
