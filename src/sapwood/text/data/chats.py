"""Reads a row's chat: OpenAI's messages, ShareGPT's conversations, a prompt and a completion, or Alpaca's fields."""

import ast
import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from sapwood.core.errors import InputError, suggest
from sapwood.core.images import PLACE
from sapwood.core.limits import MAX_ROW_SIZE, check_size
from sapwood.core.records import REASONING_KEYS, Message
from sapwood.core.values import is_chat, plain
from sapwood.text.data.row import Row, column_key, field_text
from sapwood.text.data.version import is_version_1

CHAT_COLUMNS = ("messages", "conversations", "completion", "output")
"""A row of supervised data has one of these, and the first that it has tells its shape."""
_ROLES = ("system", "developer", "user", "assistant", "tool")
_ARGUMENT_KEYS, _CALL_KEYS = ("arguments", "parameters", "args", "input"), ("name", "id", "type", "index")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_WRITTEN_CHAT = re.compile(r"""\s*\[\s*\{\s*['"](role|content|from|value)['"]\s*:.*\}\s*\]\s*""", re.DOTALL)


def chat_of(value: Any, column: str) -> list[Message]:
    """A row's list of messages, which in a table is JSON in a cell."""
    if isinstance(value, str):
        value = chat_in(value, column) or _from_cell(value, column)
    if not (isinstance(value, list) and value):
        raise InputError(f"{column} must be a list of objects, each with text as its role and its content")
    if all(map(_is_plain, value)):
        return list(value)
    return [_message(turn, f"turn {i} of {column}") for i, turn in enumerate(_from_sharegpt(value, column), start=1)]


def chat_in(value: Any, column: str) -> list[Any] | None:
    """The list of messages that a value is, or that it holds as JSON or as pandas writes a list into a CSV."""
    if is_version_1():
        return None
    is_written = isinstance(value, str) and _WRITTEN_CHAT.fullmatch(value)
    if is_written and isinstance(value := _from_cell(value, column), str):
        try:
            value = ast.literal_eval(value.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise InputError(f"{column} looks like a list of messages, and is not JSON: {value!r:.60}") from None
    return value if is_chat(value) else None


def demonstrated_chat(row: Row) -> list[Message]:
    """The chat of a row of supervised data. An assistant's turn with a `weight` of 0 is only context."""
    for column in CHAT_COLUMNS:
        if row.get(column) not in (None, ""):
            break
    else:
        raise InputError(f"there is nothing to learn: the row has no value for any of {', '.join(CHAT_COLUMNS)}")
    if column == "completion":
        context = (
            m | {"weight": 0} if m["role"] == "assistant" else m for m in map(dict, _turns(row, "prompt", "user"))
        )
        chat = [*context, *_turns(row, column, "assistant")]
    elif column == "output":
        chat = _from_alpaca(row)
    else:
        chat = chat_of(row[column], column)
    if isinstance(thought := row.get("reasoning_content"), str) and not any(map(chat[-1].get, REASONING_KEYS)):
        chat[-1] = {**chat[-1], "reasoning_content": thought}
    has_system = chat[0]["role"] in ("system", "developer")  # then the column is only a copy of it
    return [_text(row, "system", "system"), *chat] if row.get("system") and not has_system else chat


def template_options_of(row: Row) -> dict[str, Any]:
    """The row's `chat_template_kwargs`, as TRL calls them."""
    if not (given := row.get("chat_template_kwargs")):
        return {}
    if not isinstance(options := _from_cell(given, "chat_template_kwargs"), dict):
        raise InputError("chat_template_kwargs must be an object")
    return {name: value for name, value in _as_json(options).items() if value is not None}


def tools_of(row: Row) -> list[Message]:
    """The row's `tools`: definitions in OpenAI's format, with or without the `function` around each."""
    if not (given := row.get("tools") or row.get("functions")):
        return []
    if isinstance(tools := _from_cell(given, "tools"), list):
        tools = [_from_cell(tool, "tools") for tool in tools]
        if all(isinstance(tool, dict) and _is_named(tool.get("function", tool)) for tool in tools):
            return _as_json(tools)
    raise InputError("tools must be a list of functions' definitions, each with a name")


def without_padding(row: Row) -> Row:
    """Parquet gives every call and tool in a column the same keys, with null for those that were not its own."""
    stripped = Row(row)
    for key, value in row.items():
        if isinstance(value, list | dict):
            stripped[key] = _stripped(value, _is_padded(key))
    return stripped


def _stripped(value: Any, is_padded: bool) -> Any:
    if isinstance(value, list):
        return [item if _is_plain(item) else _stripped(item, is_padded) for item in value]
    if not isinstance(value, dict):
        return value
    kept = ((key, x) for key, x in value.items() if x is not None or not is_padded)
    return {key: _stripped(x, is_padded or _is_padded(key)) for key, x in kept}


@lru_cache(maxsize=1024)
def _is_padded(key: str) -> bool:
    return column_key(key) in ("tools", "functions", "tool_calls")


def _from_cell(value: Any, column: str) -> Any:
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
        check_size(value, MAX_ROW_SIZE, column)
    return value


def _as_json(value: Any) -> Any:
    """For what a chat template will write, which would spell a date or bytes as Python does."""
    return value if is_version_1() else plain(value)


def _is_plain(turn: Any) -> bool:
    """Whether it is only a known role and its text, as most are, and so needs no more reading."""
    return type(turn) is dict and len(turn) == 2 and turn.get("role") in _ROLES and type(turn.get("content")) is str


def _message(given: Any, column: str) -> Message:
    message = dict(given) if isinstance(given, dict) else {}
    if isinstance(content := message.get("content"), list) and all(map(_is_part, content)):
        thoughts = [part.get(part["type"]) or part["text"] for part in content if part["type"] in REASONING_KEYS]
        said = (PLACE if x["type"] == "image" else x["text"] for x in content if x["type"] not in REASONING_KEYS)
        message |= {"content": "".join(said)} | ({"reasoning_content": "\n".join(thoughts)} if thoughts else {})
    elif isinstance(content, dict | list | int | float) and column_key(message.get("role")) == "tool":
        message["content"] = json.dumps(_as_json(content), ensure_ascii=False, default=str)
    if message.get("function_call"):
        raise InputError(f"{column} has a function_call, which OpenAI has replaced. Write it in tool_calls.")
    if calls := message.get("tool_calls"):
        message |= {"content": message.get("content") or "", "tool_calls": _calls(calls, column)}
    if not all(isinstance(message.get(key), str) for key in ("role", "content")):
        raise InputError(f"{column} must be an object with text as its role and its content")
    if (role := column_key(message["role"])) not in _ROLES:
        raise InputError(f"{column} has the unknown role {role!r}. {suggest(role, _ROLES)}")
    for key in ("tool_calls", *REASONING_KEYS):
        if message.get(key) and role != "assistant":
            raise InputError(f"{column} has {key} in a turn of the role {role}, and only the assistant's can")
        if key in REASONING_KEYS and not isinstance(message.get(key), str | None):
            raise InputError(f"{key} in {column} must be text")
    return message | {"role": role}


def _is_part(part: Any) -> bool:
    """A piece of a message's content, as vision and reasoning data sets have them."""
    if not isinstance(part, dict) or not isinstance(kind := part.get("type"), str):
        return False
    return kind == "image" or isinstance((kind in REASONING_KEYS and part.get(kind)) or part.get("text"), str)


def _calls(calls: Any, column: str) -> list[Message]:
    calls = _from_cell(calls, column)
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, dict) and _is_named(call.get("function", call)) for call in calls):
        raise InputError(f"each tool call in {column} must be an object with a function's name and arguments")
    return [_call(call, column) for call in _as_json(calls)]


def _call(call: dict[str, Any], column: str) -> Message:
    """In OpenAI's format, whatever its arguments were called."""
    function = call.get("function", call)
    arguments: Any = next((function[key] for key in _ARGUMENT_KEYS if function.get(key) not in (None, "")), {})
    if not isinstance(_from_cell(arguments, column), dict):
        raise InputError(f"in {column}, the arguments of {function['name']} must be a JSON object: {arguments!r:.60}")
    if unread := [key for key, value in function.items() if value and key not in (*_ARGUMENT_KEYS, *_CALL_KEYS)]:
        raise InputError(f"in {column}, a call to {function['name']} has {unread[0]}. Put that in its arguments.")
    if "function" in call and function.get("arguments") == arguments:
        return call
    named = {"id": call["id"]} if "id" in call else {}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _is_named(function: Any) -> bool:
    return isinstance(function, dict) and isinstance(function.get("name"), str) and bool(function["name"])


def _from_sharegpt(turns: list[Any], column: str) -> list[Any]:
    """Turns of `from` and `value`. Its calls have no ids, which some templates need to match them with results."""
    chat, unanswered = list[Any](), list[str]()
    for number, turn in enumerate(turns):
        if isinstance(turn, dict) and "role" not in turn and "from" in turn:
            speaker, rest = column_key(turn["from"]), {k: x for k, x in turn.items() if k not in ("from", "value")}
            turn = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": turn.get("value")} | rest
            if speaker == "function_call":
                calls = [{"id": f"{number:05d}{i:04d}", **x} for i, x in enumerate(_calls(turn["content"], column))]
                turn, unanswered = turn | {"content": "", "tool_calls": calls}, [call["id"] for call in calls]
            elif turn["role"] == "tool" and unanswered:
                turn["tool_call_id"] = unanswered.pop(0)
        chat.append(turn)
    return chat


def _from_alpaca(row: Row) -> list[Message]:
    asked = [
        _text(row, name, "user")["content"] for name in ("instruction", "input") if row.get(name) not in (None, "")
    ]
    if not asked:
        raise InputError("the row has an output, and no instruction or input")
    history = _from_cell(row.get("history") or [], "history")
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise InputError("history must be a list of pairs, each an instruction and its output")
    turns = [
        {"role": role, "content": x} for pair in history for role, x in zip(("user", "assistant"), pair, strict=True)
    ]
    earlier = chat_of(turns, "history") if turns else []
    return [*earlier, {"role": "user", "content": "\n\n".join(asked)}, _text(row, "output", "assistant")]


def _turns(row: Row, column: str, role: str) -> list[Message]:
    """The column's messages, or its text as one. Text that is JSON is a chat only if it has roles."""
    value = row.get(column)
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = chat_in(value, column) or _from_cell(value, column)
    has_roles = isinstance(value, list) and value and all(isinstance(m, dict) and "role" in m for m in value)
    return chat_of(value, column) if has_roles or chat_in(value, column) else [_text(row, column, role)]


def _text(row: Row, column: str, role: str) -> Message:
    if (value := row.get(column)) is None or isinstance(value, list | dict):
        raise InputError(f"there is no {column}" if value is None else f"{column} must be text, not {value!r:.60}")
    return {"role": role, "content": field_text(value)}
