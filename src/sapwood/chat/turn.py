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
    definition: Mapping[str, Any] | None = None
    """The function as a data set wrote it, which the template then gets key for key."""

    @classmethod
    def of(cls, definition: Mapping[str, Any]) -> "ToolSpec":
        """From OpenAI's format, with or without the `function` around it."""
        function = definition.get("function", definition)
        return cls(function["name"], definition=function)

    @property
    def function(self) -> dict[str, Any]:
        if self.definition is not None:
            return dict(self.definition)
        return {"name": self.name, "description": self.description, "parameters": dict(self.parameters.body)}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """JSON, as the model wrote it."""


@dataclass(frozen=True)
class Turn:
    """A request for the assistant's next message. Earlier ones may hold `tool_calls`, in OpenAI's format."""

    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    required: bool = False
    """The reply must call one of the tools."""
    parallel: bool | None = None
    """Whether a reply may make several calls. By default it may, unless a call is `required`."""
    schema: Schema | None = None
    """The JSON schema that a reply must fit if it calls no tool."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`, over those of the config."""
    choices: Sequence[str] | None = None
    """The only replies that may be given. Empty and None both leave it free, but None lets a model's own apply."""
    pattern: str | None = None
    """The regex to which the caller constrains the reply. It is empty for a constraint of another kind."""
    continues: bool = False
    """The last message is the start of the reply: a prefill."""
    thinking_budget: int | None = None


@dataclass(frozen=True)
class Reply:
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    def message(self) -> dict[str, Any]:
        """An OpenAI message without tool call ids. `content` is always a string, since some clients fail on null."""
        calls = [{"type": "function", "function": dict(vars(call))} for call in self.tool_calls]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {key: x for key, x in optional.items() if x}
