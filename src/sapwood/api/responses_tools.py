"""The tools of a Responses request, and its `tool_choice`, as the chat path's functions."""

# ruff: noqa: RUF012 (pydantic copies a field's default)
from typing import Annotated, Any, Literal

from pydantic import Field

from sapwood.api.body import Body, Json, ToolName, only_types

_OWN_TOOLS = "Sapwood runs no tool, and has no built-in ones. Turn it off, or offer it as a function that you run."


def flat_name(namespace: str | None, name: str) -> str:
    """What the model calls a tool. `functions` is the namespace of the tools that have none."""
    return name if namespace in (None, "functions") else f"{namespace}.{name}"


class FunctionTool(Body):
    type: Literal["function"]
    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False

    def function(self) -> Json:
        return self.model_dump(exclude={"type"})


class InputFormat(Body):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(Body):
    """A tool whose input is free text. Templates know only functions, so it becomes one with a single string."""

    type: Literal["custom"]
    name: ToolName
    description: str = ""
    format: InputFormat = InputFormat(type="text")

    def function(self) -> Json:
        text = {"type": "string"}
        if self.format.definition:
            text["description"] = f"Text in this {self.format.syntax} grammar:\n{self.format.definition}"
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return {"name": self.name, "description": self.description, "parameters": parameters}


class Namespace(Body):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: list[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]]


Tool = Annotated[
    FunctionTool | CustomTool | Namespace,
    Field(discriminator="type"),
    only_types(["function", "custom", "namespace"], _OWN_TOOLS),
]


class NamedTool(Body):
    type: Literal["function", "custom"]
    name: ToolName
    namespace: ToolName | None = None

    def chat_choice(self) -> Json:
        return {"function": {"name": flat_name(self.namespace, self.name)}}


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[Annotated[NamedTool, only_types(["function", "custom"], _OWN_TOOLS)]]

    def chat_choice(self) -> Json:
        allowed = {"mode": self.mode, "tools": [tool.chat_choice() for tool in self.tools]}
        return {"type": "allowed_tools", "allowed_tools": allowed}


ToolChoice = Annotated[
    Literal["none", "auto", "required"] | NamedTool | AllowedTools,
    only_types(["function", "custom", "allowed_tools"], _OWN_TOOLS),
]
