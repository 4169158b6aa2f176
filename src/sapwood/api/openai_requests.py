"""The bodies of OpenAI's two completion routes, and their meaning in Sapwood's terms. Unknown keys are ignored."""

# ruff: noqa: RUF012 (pydantic copies a field's default)
from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, field_validator

from sapwood.api.body import Body, ChatExtensions, CommonFields, Stop, Stops, TokenCount, ToolName
from sapwood.chat.turn import Schema, ToolSpec, Turn
from sapwood.core.errors import InputError, suggest
from sapwood.core.images import PLACE, from_data_url
from sapwood.core.records import REASONING_KEYS, Message

MAX_N = 16
MAX_IMAGES = 16


class TextPart(Body):
    type: Literal["text"]
    text: str


class ImageUrl(Body):
    url: str


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: ImageUrl


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] = "{}"


class MessageToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] = ""
    name: str | None = None
    tool_calls: list[MessageToolCall] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices(*REASONING_KEYS))
    prefix: bool = False

    @field_validator("reasoning_content", mode="before")
    @classmethod
    def _take_only_text(cls, reasoning: Any) -> Any:
        """Some clients keep an object here, with another provider's encrypted or summarised reasoning."""
        return reasoning if isinstance(reasoning, str) else None

    @field_validator("content", mode="before")
    @classmethod
    def _refuse_other_media(cls, content: Any) -> Any:
        parts = [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
        if any(part.get("type") not in ("text", "image_url") for part in parts):
            raise ValueError("only parts of the types text and image_url are supported")
        return content

    @property
    def image_urls(self) -> list[str]:
        parts = [] if isinstance(self.content, str) else self.content
        return [part.image_url.url for part in parts if isinstance(part, ImagePart)]

    def plain(self) -> Message:
        text = self.content if isinstance(self.content, str) else _text_of(self.content)
        fields = self.model_dump(exclude={"content", "prefix"}) | {"images": list(map(from_data_url, self.image_urls))}
        given = {key: value for key, value in fields.items() if value}
        return given | {"role": "system" if self.role == "developer" else self.role, "content": text}


def _text_of(parts: Sequence[TextPart | ImagePart]) -> str:
    """Joins adjacent text parts with newlines, and puts a placeholder where each image is."""
    return "".join(
        ("\n" if kind is TextPart else "").join(getattr(part, "text", PLACE) for part in run)
        for kind, run in groupby(parts, type)
    )


class Function(Body):
    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class FunctionTool(Body):
    """A tool's definition. `tool_choice` uses the same shape to name a tool."""

    type: Literal["function"] = "function"
    function: Function

    def spec(self) -> ToolSpec:
        parameters = self.function.parameters or {"type": "object", "properties": {}}
        return ToolSpec(self.function.name, self.function.description, Schema(parameters, self.function.strict))


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: list[FunctionTool]


class AllowedToolsChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class NamedSchema(Body):
    body: dict[str, Any] = Field({}, alias="schema")
    strict: bool = False


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def required_schema(self) -> Schema | None:
        if self.type != "json_schema":
            return Schema({"type": "object"}) if self.type == "json_object" else None
        if self.json_schema is None:
            raise InputError("a response_format of the type json_schema needs the key json_schema")
        return Schema(self.json_schema.body, self.json_schema.strict)


class StreamOptions(Body):
    include_usage: bool = False


class SamplingRequest(CommonFields):
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    n: int = Field(1, ge=1, le=MAX_N)
    stop: Stop | Stops = []
    stream_options: StreamOptions = StreamOptions()
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[str, float] = {}

    def refuse_unsupported(self) -> None:
        for name in ("frequency_penalty", "presence_penalty", "logit_bias", "echo", "suffix"):
            if getattr(self, name, None):
                raise InputError(f"{name} is not supported")


class CompletionRequest(SamplingRequest):
    prompt: str | list[int] | Annotated[list[str] | list[list[int]], Field(max_length=MAX_N)]
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    echo: bool = False
    suffix: str = ""

    def prompts(self) -> list[str | list[int]]:
        is_one = isinstance(self.prompt, str) or all(isinstance(item, int) for item in self.prompt)
        return [self.prompt] if is_one else list(self.prompt)  # type: ignore[list-item, arg-type]


class ChatRequest(SamplingRequest, ChatExtensions):
    messages: list[ChatMessage] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[FunctionTool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | FunctionTool | AllowedToolsChoice = "auto"
    functions: list[Any] = []
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    def turn(self) -> Turn:
        if self.functions:
            raise InputError("functions is not supported. Send them as tools.")
        if (count := sum(len(message.image_urls) for message in self.messages)) > MAX_IMAGES:
            raise InputError(f"the chat has {count} images, and the limit is {MAX_IMAGES}")
        offered, is_required = self._offered_tools()
        if is_required and not offered:
            raise InputError("tool_choice requires a call, and there are no tools")
        if self.choices and (offered or self.response_format.type != "text"):
            raise InputError("choices can't be used with tools or a response_format")
        return Turn(
            [message.plain() for message in self.messages],
            offered,
            is_required,
            self.parallel_tool_calls,
            self.response_format.required_schema(),
            self._template_options(),
            None if self.choices is None else tuple(self.choices),
            continues=self.continue_final_message or not self.add_generation_prompt or self.messages[-1].prefix,
            thinking_budget=self.thinking_budget,
        )

    def _template_options(self) -> dict[str, Any]:
        options = self.chat_template_kwargs.model_dump(exclude_none=True)
        if self.reasoning_effort == "none":
            return options | {"enable_thinking": False}
        return options if self.reasoning_effort is None else {"reasoning_effort": self.reasoning_effort} | options

    def _offered_tools(self) -> tuple[list[ToolSpec], bool]:
        """The tools that `tool_choice` allows, and whether one must be called."""
        tools, choice = {tool.function.name: tool.spec() for tool in self.tools}, self.tool_choice
        if len(tools) < len(self.tools):
            raise InputError("two tools have the same name")
        if isinstance(choice, str):
            return [] if choice == "none" else list(tools.values()), choice == "required"
        if isinstance(choice, FunctionTool):
            allowed = AllowedTools(mode="required", tools=[choice])
        else:
            allowed = choice.allowed_tools
        names = dict.fromkeys(tool.function.name for tool in allowed.tools)
        for name in names.keys() - tools.keys():
            raise InputError(f"tool_choice names {name}, which is not in tools. {suggest(name, tools)}")
        return [tools[name] for name in names], allowed.mode == "required"
