"""The chat that a completion ends, for rewards that read the question too."""

from collections.abc import Mapping
from typing import Any

from sapwood.core.records import Message


def conversation(completion: str, row: Mapping[str, Any]) -> list[Message]:
    """In a run, the row carries the chat that the model saw. Any other row gives its `messages` or `prompt`."""
    asked = getattr(row, "messages", None) or row.get("messages") or row.get("prompt") or []
    before = [{"role": "user", "content": asked}] if isinstance(asked, str) else list(asked)
    return [*before, {"role": "assistant", "content": completion}]


def as_text(chat: list[Message]) -> str:
    return "\n\n".join(f"{message['role'].capitalize()}: {message['content']}" for message in chat)
