"""The body of OpenAI's `/v1/responses`, and the `ChatRequest` that it means."""

# ruff: noqa: RUF012 (pydantic copies a field's default)
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from sapwood.api.body import Body, Json, TokenCount, ToolName, only_types, refuse_keys, text_or_list
from sapwood.api.responses_items import NO_STATE, Item, flat_name
from sapwood.api.translation import ChatBuilder, TranslatedRequest, text_part
from sapwood.core.errors import InputError

_FOR_LOGPROBS = "For log-probs, use /v1/chat/completions."
_REFUSED = {
    "previous_response_id": NO_STATE,
    "conversation": NO_STATE,
    "background": "Wait for the reply, or stream it.",
    "prompt": "Sapwood stores no prompts, so send the text as instructions.",
    "moderation": "Check the text in your own program.",
    "top_logprobs": _FOR_LOGPROBS,
}
_OWN_TOOLS = "Sapwood runs no tool, and has no built-in ones. Turn it off, or offer it as a function that you run."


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


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    body: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool = False

    def response_format(self) -> Json:
        if self.type == "json_schema" and self.body is None:
            raise InputError("a text.format of the type json_schema needs the key schema")
        return {"type": self.type, "json_schema": {"schema": self.body, "strict": self.strict}}


class TextConfig(Body):
    format: TextFormat = TextFormat(type="text")


class ReasoningConfig(Body):
    effort: str | None = None


class ResponsesRequest(TranslatedRequest):
    input: Annotated[list[Item], text_or_list(Item, "content", role="user")] = []
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    tools: list[Tool] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool | None = None
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include: list[str] = []
    metadata: dict[str, str] = {}

    _refuse = refuse_keys(_REFUSED)

    def flat_tools(self) -> Iterator[tuple[Namespace | None, FunctionTool | CustomTool]]:
        for tool in self.tools:
            yield from ((tool, inner) for inner in tool.tools) if isinstance(tool, Namespace) else [(None, tool)]

    def chat_fields(self) -> Json:
        if "message.output_text.logprobs" in self.include:
            raise InputError(f"include: message.output_text.logprobs is not supported. {_FOR_LOGPROBS}")
        chat = ChatBuilder()
        chat.system([text_part(self.instructions)] if self.instructions else [])
        for item in self.input:
            item.add_to(chat)
        if not chat.messages:
            raise InputError("input is empty. Give it a text, or a list of messages.")
        return {
            "messages": chat.messages,
            "max_tokens": self.max_output_tokens,
            "tools": [{"function": _function(group, tool)} for group, tool in self.flat_tools()],
            "tool_choice": self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.chat_choice(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": self.text.format.response_format(),
            "reasoning_effort": self.reasoning.effort,
        }


def _function(group: Namespace | None, tool: FunctionTool | CustomTool) -> Json:
    if group is None:
        return tool.function()
    about = "\n".join(filter(None, [group.description, tool.description]))
    return tool.function() | {"name": flat_name(group.name, tool.name), "description": about}
