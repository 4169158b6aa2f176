"""`tool`: a Python function that the model can call."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, get_type_hints

from pydantic import BaseModel, ValidationError, create_model

from sapwood.core.errors import InputError

Handler = Callable[..., Any]
_JSON_TYPES = {"string": str, "integer": int, "number": int | float, "boolean": bool, "array": list, "object": dict}


@dataclass(frozen=True)
class Tool:
    """Calling it calls its handler."""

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
        """What to call the handler with. It raises an `InputError`, meant for the model, if the arguments don't fit."""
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
    """A plain function gets a thread of its own. One that never returns holds up no episode, and no exit."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments, **keywords)
    outcome: Future[Any] = Future()

    def work() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(function(*arguments, **keywords))
            except Exception as error:
                outcome.set_exception(error)

    threading.Thread(target=work, name="tool", daemon=True).start()
    result = await asyncio.wrap_future(outcome)
    return await result if inspect.isawaitable(result) else result


def _types_of(handler: Handler) -> type[BaseModel]:
    hints = get_type_hints(handler, include_extras=True)
    fields: dict[str, Any] = {
        name: (hints.get(name, Any), ... if parameter.default is parameter.empty else parameter.default)
        for name, parameter in inspect.signature(handler).parameters.items()
        if name != "context" and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }
    return create_model("Arguments", **fields)
