"""The items of a Responses request's `input`. Each adds itself to a chat."""

# ruff: noqa: RUF012 (pydantic copies a field's default)
import base64
import json
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from sapwood.api.body import Body, Json, only_types, text_or_list
from sapwood.api.responses_tools import Tool, flat_name
from sapwood.api.translation import ChatBuilder, image_part, text_part
from sapwood.core.errors import InputError

NO_STATE = "Sapwood stores no responses, so send the whole conversation as input, with each earlier reply's output."
_PACKED = "sapwood:"


def packed(reasoning: str) -> str:
    """For `encrypted_content`, which is all that some clients send back of a reasoning item. It is only encoded."""
    return _PACKED + base64.b64encode(reasoning.encode()).decode()


class Text(Body):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str

    def part(self) -> Json:
        return text_part(self.text)


class Refusal(Body):
    type: Literal["refusal"]
    refusal: str

    def part(self) -> Json:
        return text_part(self.refusal)


class InputImage(Body):
    type: Literal["input_image"]
    image_url: str = ""

    def part(self) -> Json:
        if not self.image_url:
            raise InputError("an input_image needs a data URL as its image_url. Sapwood keeps no files.")
        return image_part(self.image_url)


Part = Annotated[
    Text | Refusal | InputImage,
    Field(discriminator="type"),
    only_types(["input_text", "input_image", "output_text", "refusal", "text"], "Send its content as text."),
]
Parts = Annotated[list[Part], text_or_list(Part, "text", type="input_text")]


class MessageItem(Body):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts

    def add_to(self, chat: ChatBuilder) -> None:
        parts = [part.part() for part in self.content]
        if self.role == "user":
            chat.user(parts)
        elif self.role != "assistant":
            chat.system(parts)
        elif all("text" in part for part in parts):
            has_answered = bool(chat.last.get("content")) and not chat.last.get("tool_calls")
            chat.assistant("".join(part["text"] for part in parts), begins_turn=has_answered)
        else:
            raise InputError("input: an assistant's message can't hold an image")


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: list[Text] = []
    summary: list[Text] = []
    encrypted_content: str = ""

    def add_to(self, chat: ChatBuilder) -> None:
        if text := self._text():
            chat.assistant(reasoning=text, begins_turn=not chat.last.get("tool_calls"))

    def _text(self) -> str:
        if self.content or not self.encrypted_content.startswith(_PACKED):
            return "\n\n".join(part.text for part in self.content or self.summary)
        try:
            return base64.b64decode(self.encrypted_content.removeprefix(_PACKED), validate=True).decode()
        except ValueError:
            raise InputError("input: a reasoning item's encrypted_content is damaged. Send it as it came.") from None


class FunctionCall(Body):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = "{}"

    def add_to(self, chat: ChatBuilder) -> None:
        chat.call(self.call_id, flat_name(self.namespace, self.name), self.arguments)


class CustomToolCall(Body):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    def add_to(self, chat: ChatBuilder) -> None:
        arguments = json.dumps({"input": self.input}, ensure_ascii=False)
        chat.call(self.call_id, flat_name(self.namespace, self.name), arguments)


class CallOutput(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Parts

    def add_to(self, chat: ChatBuilder) -> None:
        chat.result(self.call_id, [part.part() for part in self.output])


class AdditionalTools(Body):
    type: Literal["additional_tools"]
    tools: list[Tool]

    def add_to(self, chat: ChatBuilder) -> None:
        """They join the request's own tools, since a template lists all in one place."""


_KINDS = [
    "additional_tools",
    "message",
    "reasoning",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
]
Item = Annotated[
    MessageItem | ReasoningItem | FunctionCall | CustomToolCall | CallOutput | AdditionalTools,
    Field(discriminator="type"),
    only_types(_KINDS, NO_STATE, default="message"),
    BeforeValidator(lambda x: x | {"type": "item_reference"} if isinstance(x, dict) and x.keys() == {"id"} else x),
]
