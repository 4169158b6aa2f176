"""What is asked of the assistant in one turn, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sapwood.core.records import Message


@dataclass(frozen=True)
class Schema:
    """A JSON schema. Unless it is `strict`, a keyword that a grammar can't enforce is ignored."""

    body: Mapping[str, Any]
    strict: bool = False


@dataclass(frozen=True)
class ToolSpec:
    name: str
    description: str = ""
    parameters: Schema = field(default_factory=lambda: Schema({"type": "object", "properties": {}}))

    @property
    def function(self) -> dict[str, Any]:
        return {"name": self.name, "description": self.description, "parameters": dict(self.parameters.body)}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """JSON, as the model wrote it."""


@dataclass(frozen=True)
class Turn:
    """An earlier assistant message may hold `tool_calls`, in OpenAI's shape."""

    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    required: bool = False
    """The reply must call one of the tools."""
    parallel: bool | None = None
    """Whether a reply may make several calls. By default a free one may, and a required one may not."""
    schema: Schema | None = None
    """What a reply that calls no tool must fit."""
    thinking: bool | None = None
    """By default, as the model's template has it."""
    choices: Sequence[str] | None = None
    """The only replies that may be given."""


@dataclass(frozen=True)
class Reply:
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    def message(self) -> dict[str, Any]:
        """In OpenAI's shape, but for the calls' ids. `content` is always a string, since some clients fail on null."""
        calls = [{"type": "function", "function": dict(vars(call))} for call in self.tool_calls]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {key: x for key, x in optional.items() if x}
