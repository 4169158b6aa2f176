"""Tools from Python functions, and the loop in which a model calls them."""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, get_type_hints

from pydantic import BaseModel, ValidationError, create_model

from sapwood.core.errors import InputError, suggest
from sapwood.core.records import Message
from sapwood.system.deadline import own_timeout
from sapwood.system.exits import UserThread, user_code

Handler = Callable[..., Any]
_JSON_TYPES = {"string": str, "integer": int, "number": int | float, "boolean": bool, "array": list, "object": dict}
_NO_CALL = "That was not a whole, valid tool call. Call a tool."
_NO_ANSWER = "That reply ended within its thinking. Answer, or call a tool."


@dataclass(frozen=True)
class Tool:
    """A function that a model may call, with its JSON schema. Calling the `Tool` calls its handler."""

    name: str
    description: str
    parameters: Mapping[str, Any]
    handler: Handler
    _types: type[BaseModel] | None = None
    """Where the schema came from the signature, this checks the arguments and converts them."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.handler(*arguments, **keywords)

    @property
    def spec(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": dict(self.parameters)}
        return {"type": "function", "function": function}

    @classmethod
    def of(cls, given: "Tool | Handler") -> "Tool":
        return given if isinstance(given, Tool) else tool()(given)

    def keywords(self, arguments: Any, context: Any) -> dict[str, Any]:
        """The handler's keyword arguments. Raises an `InputError`, meant for the model, if `arguments` don't fit."""
        if not isinstance(arguments, dict):
            raise InputError("the arguments must be a JSON object")
        for name, schema in self.parameters.get("properties", {}).items():
            if name in arguments and isinstance(schema, dict):
                if not isinstance(arguments[name], _JSON_TYPES.get(str(schema.get("type")), object)):
                    raise InputError(f"{name} must be of the type {schema['type']}")
                if arguments[name] not in schema.get("enum", [arguments[name]]):
                    raise InputError(f"{name} must be one of {schema['enum']}")
        if self._types:
            try:
                checked = self._types.model_validate(arguments)
            except ValidationError as error:
                first = error.errors()[0]
                raise InputError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
            arguments = arguments | {name: getattr(checked, name) for name in checked.model_fields_set}
        signature = inspect.signature(self.handler)
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        keywords = arguments | ({"context": context} if takes_any or "context" in signature.parameters else {})
        try:
            signature.bind(**keywords)
        except TypeError as error:
            raise InputError(str(error)) from None
        return keywords


def tool(
    name: str | None = None, *, description: str | None = None, parameters: Mapping[str, Any] | None = None
) -> Callable[[Handler], Tool]:
    """A decorator. By default the name, description and JSON schema are the function's name, docstring and types."""
    if callable(name):
        raise InputError("tool takes parentheses: write @tool() or @tool(name=...)")

    def wrap(handler: Handler) -> Tool:
        label, about = name or handler.__name__, description or inspect.getdoc(handler) or ""
        if parameters is not None:
            return Tool(label, about, parameters, handler)
        types = _types_of(handler)
        schema = types.model_json_schema()
        for part in (schema, *schema["properties"].values()):
            part.pop("title", None)  # it would only lengthen the prompt
        return Tool(label, about, schema, handler, types)

    return wrap


async def call(function: Handler, /, *arguments: Any, **keywords: Any) -> Any:
    """Awaits a sync or async tool."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments, **keywords)
    result = await in_thread("the tool", function, *arguments, **keywords)
    return await result if inspect.isawaitable(result) else result


async def in_thread(name: str, function: Handler, /, *arguments: Any, **keywords: Any) -> Any:
    """Calls user code in a daemon thread, so that a hang blocks neither other episodes nor the process's exit."""
    outcome: Future[Any] = Future()

    def work() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                with user_code(name, passes=()):
                    result = function(*arguments, **keywords)
                outcome.set_result(result)
            except StopIteration as error:  # an asyncio future refuses it, and would never be done
                outcome.set_exception(RuntimeError(f"{name} raised {error!r}"))
            except Exception as error:
                outcome.set_exception(error)

    UserThread(target=work, name=name.removeprefix("the "), daemon=True).start()
    return await asyncio.wrap_future(outcome)


def _types_of(handler: Handler) -> type[BaseModel]:
    hints = get_type_hints(handler, include_extras=True)
    fields: dict[str, Any] = {
        name: (hints.get(name, Any), ... if parameter.default is parameter.empty else parameter.default)
        for name, parameter in inspect.signature(handler).parameters.items()
        if name != "context" and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }
    return create_model("Arguments", **fields)


Ask = Callable[[Sequence[Message]], Awaitable[Message]]
"""Maps a chat to the assistant's next message, in OpenAI's format."""


@dataclass(frozen=True)
class Transcript:
    """The outcome of a tool loop. If `result` and `answer` are both None, it reached `max_turns`."""

    messages: Sequence[Message]
    turns: int
    failed_calls: int
    """How many tool calls were malformed, were refused or timed out."""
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
    """One turn's calls run concurrently. If several return a reward, the first counts: the model gets one guess."""
    chat, by_name, failed = list(messages), {tool.name: tool for tool in tools}, 0
    for turn in range(1, max_turns + 1):
        chat.append(reply := await ask(chat))
        calls = reply.get("tool_calls") or ()
        only_thought = bool(reply.get("reasoning_content")) and not reply["content"]
        if not calls and may_answer and not (reply.get("has_broken_call") or only_thought):
            return Transcript(chat, turn, failed, answer=reply["content"])
        if not calls:
            failed += 1
            chat.append({"role": "user", "content": _NO_ANSWER if only_thought and may_answer else _NO_CALL})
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
    """Runs one tool call. An invalid call, a timeout or a tool's `InputError` becomes an error that the model sees."""
    if (chosen := tools.get(function["name"])) is None:
        return _Failure(f"there is no tool {function['name']}. {suggest(function['name'], tools)}")
    try:
        keywords = chosen.keywords(json.loads(function["arguments"]), context)
    except ValueError as error:
        return _Failure(f"bad arguments: {error}")
    try:
        with own_timeout(seconds):
            return await asyncio.wait_for(call(chosen.handler, **keywords), seconds)
    except TimeoutError:
        return _Failure(f"{chosen.name} took too long")
    except InputError as error:
        return _Failure(str(error))
