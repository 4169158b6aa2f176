"""The body of Anthropic's `/v1/messages`, and the `ChatRequest` that it means."""

# ruff: noqa: RUF012 (pydantic copies a field's default)
import json
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field

from sapwood.api.body import Body, Json, Stops, TokenCount, ToolName, only_types, refuse_keys, text_or_list
from sapwood.api.translation import ChatBuilder, TranslatedRequest, image_part, text_part
from sapwood.core.errors import InputError
from sapwood.net.server import ApiError

INVALID_INPUT = "INVALID_JSON"
"""A call's input must be an object, so any other arguments that a model writes go under this key, as text."""
_BILLING_HEADER = "x-anthropic-billing-header:"
"""Begins a system block of Claude Code's that is meant for the server. It would make every prompt's start differ."""
_NO_STATE = "Sapwood stores no conversation, so send all of it in messages."
_REFUSED = {
    "container": "Run code in your own program, as a tool.",
    "mcp_servers": "Connect to them in your own program, and send their tools as tools.",
    "resumption": _NO_STATE,
    "compaction": "Shorten the conversation in your own program.",
}
_AS_TEXT = "Send its content as text."
_AS_TEXT_OR_TOOL = "Send content as text, and tools in tools."


class Text(Body):
    type: Literal["text"]
    text: str

    def part(self) -> Json:
        return text_part(self.text)


class Base64Source(Body):
    type: Literal["base64"]
    data: str


class Image(Body):
    type: Literal["image"]
    source: Annotated[Base64Source, only_types(["base64"], "Sapwood fetches no URL and keeps no files.")]

    def part(self) -> Json:
        return image_part(f"data:;base64,{self.source.data}")


class TextSource(Body):
    type: Literal["text"]
    data: str


class Document(Body):
    type: Literal["document"]
    source: Annotated[TextSource, only_types(["text"], _AS_TEXT)]
    title: str = ""
    context: str = ""

    def part(self) -> Json:
        return text_part("\n".join(filter(None, [self.title, self.context, self.source.data])))


class ToolReference(Body):
    """What a program's own search for tools found. A template lists every tool, so it need only be named."""

    type: Literal["tool_reference"]
    tool_name: str

    def part(self) -> Json:
        return text_part(f"You can call the tool {self.tool_name}.")


_CONTENT = ("text", "image", "document")
Content = Annotated[
    Text | Image | Document | ToolReference,
    Field(discriminator="type"),
    only_types([*_CONTENT, "tool_reference"], _AS_TEXT),
]


class Thinking(Body):
    """A redacted block is another provider's, and has nothing that a model here could read."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = {}

    def arguments(self) -> str:
        written = self.input.get(INVALID_INPUT)
        return (
            written if isinstance(written, str) and len(self.input) == 1 else json.dumps(self.input, ensure_ascii=False)
        )


class ToolResult(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[Content], text_or_list(Content, "text", type="text")] = []
    is_error: bool = False

    def parts(self) -> list[Json]:
        """No template has a field for `is_error`, so the text says it."""
        parts = [block.part() for block in self.content]
        if not self.is_error:
            return parts
        said = parts.pop(0)["text"] if parts and "text" in parts[0] else ""
        return [text_part(said if said.lower().startswith("error") else f"Error: {said}"), *parts]


Block = Annotated[
    Text | Image | Document | Thinking | ToolUse | ToolResult,
    Field(discriminator="type"),
    only_types([*_CONTENT, "thinking", "redacted_thinking", "tool_use", "tool_result"], _AS_TEXT_OR_TOOL),
]


class InputMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], text_or_list(Block, "text", type="text")]
    clear_at: Literal["next_user_message", "never"] = "never"


class ClientTool(Body):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str = ""
    input_schema: dict[str, Any] = {}
    input_examples: list[dict[str, Any]] = []
    strict: bool = False

    def function(self) -> Json:
        examples = [f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        about = "\n".join(filter(None, [self.description, *examples]))
        return {"name": self.name, "description": about, "parameters": self.input_schema, "strict": self.strict}


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool | None = None

    def chat_fields(self) -> Json:
        if self.type == "tool" and self.name is None:
            raise InputError("a tool_choice of the type tool needs the key name")
        choice = {"any": "required", "tool": {"function": {"name": self.name}}}.get(self.type, self.type)
        is_serial = self.disable_parallel_tool_use
        return {"tool_choice": choice, "parallel_tool_calls": None if is_serial is None else not is_serial}


class ThinkingConfig(Body):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None


class OutputFormat(Body):
    type: Literal["json_schema"]
    body: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


_OWN_TOOLS = "Sapwood runs no tool, and has no built-in ones. Give the tool an input_schema, and run it yourself."


class MessagesRequest(TranslatedRequest):
    messages: list[InputMessage] = Field(min_length=1)
    system: Annotated[list[Text], text_or_list(Text, "text", type="text")] = []
    max_tokens: TokenCount | None = None
    stop_sequences: Stops = []
    tools: list[Annotated[ClientTool, only_types(["custom"], _OWN_TOOLS, default="custom")]] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingConfig = ThinkingConfig(type="adaptive")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    """The name that `output_config.format` had as a beta."""
    thread: dict[str, Any] | None = None

    _refuse = refuse_keys(_REFUSED)

    def chat_fields(self) -> Json:
        if self.thread is not None:  # the client's tool runner asks for one, and goes on without at this code
            raise ApiError(400, f"thread is not supported. {_NO_STATE}", "thread_unsupported_request")
        switch = {"enabled": True, "disabled": False}.get(self.thinking.type)
        fields = self.tool_choice.chat_fields() | {
            "messages": self._messages(),
            "continue_final_message": self.messages[-1].role == "assistant",
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": [{"function": tool.function()} for tool in self.tools],
            "reasoning_effort": self.output_config.effort,
            "chat_template_kwargs": {"enable_thinking": switch}
            | self.chat_template_kwargs.model_dump(exclude_none=True),
        }
        if switch and self.thinking_budget is None:
            fields["thinking_budget"] = self.thinking.budget_tokens
        if form := self.output_config.format or self.output_format:
            fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": form.body}}
        return fields

    def _messages(self) -> list[Json]:
        chat = ChatBuilder()
        chat.system(
            [block.part() for block in self.system if block.text and not block.text.startswith(_BILLING_HEADER)]
        )
        last_user = max((place for place, x in enumerate(self.messages) if x.role == "user"), default=0)
        shown = (x for place, x in enumerate(self.messages) if x.clear_at == "never" or place >= last_user)
        for role, run in groupby(shown, lambda message: message.role):  # the API takes such a run as one turn
            parts = []
            if role == "assistant":
                chat.assistant(begins_turn=True)
            blocks = [block for message in run for block in message.content]
            for block in blocks:
                match role, block:
                    case "assistant", Text():
                        chat.assistant(content=block.text)
                    case "assistant", Thinking():
                        chat.assistant(reasoning=block.thinking)
                    case "assistant", ToolUse():
                        chat.call(block.id, block.name, block.arguments())
                    case "user", ToolResult():
                        chat.result(block.tool_use_id, block.parts())
                    case "user" | "system", Text() | Image() | Document():
                        parts.append(block.part())
                    case _:
                        raise InputError(f"messages: a {block.type} block can't be in a message of the role {role}")
            if role == "system":
                chat.system(parts)
            elif role == "user" and (parts or not blocks):
                chat.user(parts)
        return chat.messages
