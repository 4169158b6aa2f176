"""Hashes of split keys, which decide the tasks that are held out."""

import json
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from sapwood.core.records import Message, derive_seed

chat_key = json.JSONEncoder(sort_keys=True, default=str).encode
"""The default split key of a task with these messages."""


def chat_hash(messages: Sequence[Message]) -> int:
    """`split_hash(chat_key(messages))`, without parsing the key again."""
    key = chat_key(messages)
    if ("\\u" in key or "\\r" in key) and (respelt := normalized(messages)) != messages:
        key = chat_key(respelt)
    return derive_seed("split", key)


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
