"""Hashes of split keys, which decide the tasks that are held out."""

import json
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from json.encoder import encode_basestring_ascii
from typing import Any

from sapwood.core.records import Message, derive_seed, seed_of_text

_encode = json.JSONEncoder(sort_keys=True, default=str).encode


def chat_key(messages: Sequence[Message]) -> str:
    """The default split key: the messages as JSON with sorted keys. Plain ones are written here, in half the time."""
    parts = []
    for message in messages:
        is_plain = type(message) is dict and len(message) == 2
        role, content = (message.get("role"), message.get("content")) if is_plain else (None, None)
        if type(role) is not str or type(content) is not str:
            return _encode(messages)
        parts.append(f'{{"content": {encode_basestring_ascii(content)}, "role": {encode_basestring_ascii(role)}}}')
    return f"[{', '.join(parts)}]"


def chat_hash(messages: Sequence[Message]) -> int:
    """`split_hash(chat_key(messages))`, without parsing the key again or calling `repr`, which are both slow."""
    key = chat_key(messages)
    if "\\" in key and not all(map(_is_normalized, messages)):
        key = chat_key(normalized(messages))
    escaped = key.replace("\\", "\\\\").replace("'", "\\'")  # all that `repr` changes in printable ASCII
    return seed_of_text(f"('split', '{escaped}')")


def loose_chat_hash(messages: Sequence[Message]) -> int:
    """The same for chats whose text differs only in case or spacing."""

    def loosened(message: Message) -> Message:
        text = message.get("content")
        return {**message, "content": " ".join(text.casefold().split())} if isinstance(text, str) else message

    return chat_hash(list(map(loosened, messages)))


def _is_normalized(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_normalized, value.values()))
    return isinstance(value, str) and "\r" not in value and unicodedata.is_normalized("NFC", value)


def split_hash(key: str) -> int:
    """The same however the key's accents are composed and its lines end, even if it is JSON that escapes them."""
    if isinstance(key, str) and ("\\u" in key or "\\r" in key):
        with suppress(ValueError):
            key = json.dumps(normalized(json.loads(key)))
    return derive_seed("split", normalized(key))


def normalized(value: Any) -> Any:
    """`value` with all its text in Unicode's NFC, and with `\\n` as the line end."""
    if isinstance(value, str):
        text = unicodedata.normalize("NFC", value)
        return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
    if isinstance(value, dict):
        return {key: normalized(item) for key, item in value.items()}
    return type(value)(map(normalized, value)) if type(value) in (list, tuple) else value
