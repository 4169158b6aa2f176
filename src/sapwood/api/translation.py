"""What other dialects' requests share, as each becomes a `ChatRequest`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from pydantic import ValidationError

from sapwood.api.body import ChatExtensions, CommonFields, Json
from sapwood.api.openai_requests import ChatRequest
from sapwood.core.errors import InputError


class TranslatedRequest(CommonFields, ChatExtensions, ABC):
    @abstractmethod
    def chat_fields(self) -> Json:
        """The fields of a `ChatRequest` that this dialect spells in its own way."""

    def chat_request(self) -> ChatRequest:
        shared = self.model_dump(include={*CommonFields.model_fields, *ChatExtensions.model_fields}, exclude_unset=True)
        try:
            return ChatRequest.model_validate(shared | self.chat_fields())
        except ValidationError as error:
            fault = error.errors()[0]
            raise InputError(f"{fault['loc'][0]}: {fault['msg']}") from None


class ChatBuilder:
    """Collects a dialect's items into the messages of a `ChatRequest`, in a form that every template takes."""

    def __init__(self) -> None:
        self.messages: list[Json] = []
        self._ids: dict[str, str] = {}

    @property
    def last(self) -> Json:
        return self.messages[-1] if self.messages else {"role": None}

    def system(self, parts: Sequence[Json]) -> None:
        """Qwen3.5's template, among others, takes only one system message, at the start. A later one is the user's."""
        if parts and self.last["role"] == "system":
            self.last["content"] += parts
        elif parts:
            self.messages.append({"role": "user" if self.messages else "system", "content": list(parts)})

    def user(self, parts: Sequence[Json]) -> None:
        self.messages.append({"role": "user", "content": list(parts)})

    def assistant(self, content: str = "", reasoning: str = "", begins_turn: bool = False) -> None:
        """Adds to the assistant's turn. An episode's policy knows its own reply only as one message."""
        if begins_turn or self.last["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []})
        self.last["content"] += content
        self.last["reasoning_content"] += reasoning

    def call(self, call_id: str, name: str, arguments: str) -> None:
        """The call's id becomes its place in the chat, as a template may show it. Mistral's needs nine characters."""
        self.assistant()
        self._ids[call_id] = own = f"{len(self.messages) - 1:05d}{len(self.last['tool_calls']):04d}"
        self.last["tool_calls"].append({"id": own, "function": {"name": name, "arguments": arguments}})

    def result(self, call_id: str, parts: Sequence[Json]) -> None:
        """Results go in the order of their calls, which is all that pairs them in most templates."""
        if (own := self._ids.get(call_id)) is None:
            raise InputError(f"a tool's result is for the call {call_id!r:.80}, which is not before it. Send it too.")
        place = len(self.messages)
        while self.messages[place - 1].get("tool_call_id", "") > own:
            place -= 1
        self.messages.insert(place, {"role": "tool", "tool_call_id": own, "content": list(parts)})


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}
