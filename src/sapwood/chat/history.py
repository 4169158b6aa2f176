"""Converts a chat in OpenAI's format, with its reasoning, tool calls and results, to what one template takes."""

import json
from collections.abc import Sequence
from typing import Any

from sapwood.chat.calls.arguments import Json
from sapwood.chat.calls.call_format import FALLBACK
from sapwood.chat.dialect import Dialect
from sapwood.chat.turn import ToolCall, ToolSpec
from sapwood.core.errors import InputError
from sapwood.core.records import REASONING_KEYS, Message


def calls_of(message: Message) -> tuple[ToolCall, ...]:
    functions = (call["function"] for call in message.get("tool_calls") or ())
    return tuple(ToolCall(f["name"], _as_json(f.get("arguments") or "{}")) for f in functions)


def reasoning_of(message: Message) -> str:
    return next((message[key] for key in REASONING_KEYS if message.get(key)), "")


def parsed(arguments: str) -> Any:
    """Arguments that aren't JSON stay text."""
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments


def _as_json(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def without_reasoning(message: Message) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key not in REASONING_KEYS}


def with_thought_apart(message: Message, dialect: Dialect, opened: str) -> Message:
    """Moves a thought out of a reply's content, where a caller that sends back the sampled text has it.

    `opened` is the mark that the template's prompts end in, which such a text may lack.
    """
    text, marks = message["content"], dialect.thinking
    if not isinstance(text, str) or reasoning_of(message):
        return message
    text = opened + text if marks.lacks_opening(text) else text
    if not marks.begins(text):
        return message
    thought, rest = marks.split(text)
    return {**message, "content": rest, "reasoning_content": thought}


def with_thought_placed(message: Message, dialect: Dialect, opened: str) -> Message:
    """Puts a reply's thought where the template looks for one. The template decides whether the model sees it again."""
    marks, key = dialect.thinking, dialect.reasoning_key
    if not (key or marks.answer_head or reasoning_of(message)):
        is_headless = isinstance(text := message["content"], str) and marks.lacks_opening(text)
        return {**message, "content": opened + text} if is_headless else message
    message = with_thought_apart(message, dialect, opened)
    thought, rest = reasoning_of(message), without_reasoning(message)
    if marks.answer_head and thought and rest.get("tool_calls"):  # Harmony's template takes only one text with a call
        thought, rest["content"] = f"{thought}\n{rest['content']}".strip(), ""
    if not thought:
        return rest
    return rest | ({key: thought} if key else {"content": marks.write(thought) + rest["content"]})


def for_template(messages: Sequence[Message], tools: Sequence[ToolSpec], dialect: Dialect) -> list[Message]:
    """What the template doesn't write goes in as text: tools in the system message, and results in the user's."""
    chat = _one_call_a_turn(messages) if dialect.calls.joint is None else list(messages)
    chat = [_with_calls(message, dialect) for message in chat]
    if not (dialect.lists_tools or dialect.writes_calls):
        chat = _results_as_users(chat)
    if dialect.lists_tools:
        return chat
    if tools:
        listed = "\n".join(json.dumps(tool.function, ensure_ascii=False) for tool in tools)
        form = dialect.calls
        example = f"{form.open}NAME{form.middle}ARGUMENTS{form.close}"
        given = f"{chat.pop(0)['content']}\n\n" if chat[0]["role"] == "system" else ""
        described = f"{given}You can call these tools:\n{listed}\nWrite a call as:\n{example}"
        chat.insert(0, {"role": "system", "content": described})
    if not dialect.has_system_role and len(chat) > 1 and chat[0]["role"] == "system":
        chat[:2] = [{**chat[1], "content": f"{chat[0]['content']}\n\n{chat[1]['content']}"}]
    return chat


def _with_calls(message: Message, dialect: Dialect) -> Message:
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    if not (calls := calls_of(message)):
        return rest
    for call in () if isinstance(dialect.calls.syntax, Json) else calls:
        if not isinstance(parsed(call.arguments), dict):
            raise InputError(f"the arguments of a call to {call.name} must be a JSON object, not {call.arguments:.60}")
    if not dialect.writes_calls:
        separator = "\n" if dialect.calls is FALLBACK else ""
        return rest | {"content": separator.join(filter(None, [message["content"], dialect.calls.write(calls)]))}
    written = []
    for given, call in zip(message["tool_calls"], calls, strict=True):
        arguments = call.arguments if dialect.wants_json_text else parsed(call.arguments)
        written.append({"type": "function"} | given | {"function": {"name": call.name, "arguments": arguments}})
    return rest | {"tool_calls": written}


def _one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Gives each of a turn's calls a turn of its own, before its result. A template may write only the first."""
    chat, waiting = list[Message](), list[Message]()
    for message in messages:
        if message["role"] != "tool":
            chat, waiting = [*chat, *waiting], []
        elif waiting:
            ids = [turn["tool_calls"][0].get("id") for turn in waiting]
            own = waiting.pop(ids.index(message.get("tool_call_id")) if message.get("tool_call_id") in ids else 0)
            is_first = chat[-1]["role"] == "assistant"
            chat.append({**chat.pop(), "tool_calls": own["tool_calls"]} if is_first else own)
        if len(calls := message.get("tool_calls") or ()) > 1:
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]
            message = {**message, "tool_calls": []}
        chat.append(message)
    return [*chat, *waiting]


def _results_as_users(messages: Sequence[Message]) -> list[Message]:
    chat: list[Message] = []
    for number, message in enumerate(messages):
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if number and messages[number - 1]["role"] == "tool":
                result = f"{chat.pop()['content']}\n{result}"
            message = {"role": "user", "content": result}
        chat.append(message)
    return chat
