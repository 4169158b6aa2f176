"""The body of OpenAI's `/v1/responses`, and the `ChatRequest` that it means."""

# ruff: noqa: RUF012 (pydantic copies a field's default)
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from sapwood.api.body import Body, Json, TokenCount, refuse_keys, text_or_list
from sapwood.api.responses_items import NO_STATE, AdditionalTools, Item
from sapwood.api.responses_tools import CustomTool, FunctionTool, Namespace, Tool, ToolChoice, flat_name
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
        added = [tool for item in self.input if isinstance(item, AdditionalTools) for tool in item.tools]
        for tool in [*self.tools, *added]:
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
