"""Keeps text that spells a control token, such as `</s>`, from becoming that token.

A template turns a chat into one string, in which its own `</s>` and a user's look alike. So the user's is first broken
up with `_ESCAPE`. Any that is still whole after rendering is the template's, and only those are tokenized as tokens.
"""

import json
import re
import secrets
from collections.abc import Collection, Mapping
from contextlib import suppress
from copy import copy
from functools import lru_cache
from itertools import groupby
from typing import Any

from sapwood.chat.history import parsed
from sapwood.core.errors import InputError
from sapwood.core.images import PLACE
from sapwood.core.records import Message
from sapwood.core.schema_limits import check_nesting

_ESCAPE, _ALIAS = (str(10**15 + secrets.randbelow(9 * 10**15)) for _ in range(2))
"""Digits pass through a template's filters unchanged. They are random, so that no text can hold them."""
MAX_SPELT = 100_000


def unescaped(text: str) -> str:
    return text.replace(_ESCAPE, "")


class Escaper:
    def __init__(self, controls: Collection[str], reply_marks: Collection[str]) -> None:
        """`reply_marks` are the controls that a model writes within a reply, which stay tokens in one."""
        self._controls = controls
        self._all = _starts({*controls} - {PLACE})  # PLACE stays whole, since it marks where an image goes
        self._in_replies = _starts({*controls} - {PLACE, *reply_marks})

    def message(self, message: Message) -> Message:
        own = self._in_replies if message["role"] == "assistant" else self._all
        escaped = {key: _escaped(value, own) for key, value in message.items() if key != "tool_calls"}
        if calls := message.get("tool_calls"):
            escaped["tool_calls"] = list(map(self._call, calls))
        return escaped

    def reply(self, text: str) -> str:
        return _escaped(text, self._in_replies)

    def spelt_in_reply(self, text: str) -> str | None:
        """The first control token that `reply` would keep as text."""
        found = self._in_replies.search(text)
        return found and max(token for token in self._controls if text.startswith(token, found.start()))

    def value(self, value: Any) -> Any:
        """Escapes every string in a JSON value."""
        return _escaped(value, self._all)

    def _call(self, call: Mapping[str, Any]) -> Any:
        """Arguments that come as JSON may spell a token with JSON's own escapes."""
        if isinstance(arguments := call["function"].get("arguments"), str) and "\\" in arguments:
            read = parsed(arguments)
            if read is not arguments and (escaped := self.value(read)) != read:
                call = {**call, "function": {**call["function"], "arguments": json.dumps(escaped, ensure_ascii=False)}}
        return self.value(call)


def _starts(tokens: Collection[str]) -> re.Pattern[str]:
    """Matches the first character of each token in a text, even where two overlap."""
    groups = groupby(sorted(token for token in tokens if len(token) > 1), key=lambda token: token[0])
    each = (f"{re.escape(first)}(?={'|'.join(re.escape(token[1:]) for token in group)})" for first, group in groups)
    return re.compile("|".join(each) or "(?!)")


def _escaped(value: Any, starts: re.Pattern[str]) -> Any:
    def walk(part: Any) -> Any:
        if isinstance(part, str):
            text, count = starts.subn(rf"\g<0>{_ESCAPE}", part, MAX_SPELT + 1)
            if count > MAX_SPELT:
                raise InputError(f"a text spells the model's control tokens more than {MAX_SPELT:,} times")
            return text
        if isinstance(part, dict):
            return {walk(key): walk(item) for key, item in part.items()}
        return list(map(walk, part)) if isinstance(part, list | tuple) else part

    if not isinstance(value, str):
        with suppress(RecursionError):
            if not starts.search(repr(value)):  # many times as fast as the walk, and every prompt has all the tools
                return value
        check_nesting(value, "a message or a tool's definition")
    return walk(value)


class PlainTokenizer:
    """A copy of a tokenizer that takes each control token's spelling as text, and knows the token by an alias.

    Tokenizing the text between the template's tokens piece by piece would differ, where a tokenizer marks the start of
    a text or a token takes the spaces beside it.
    """

    def __init__(self, tokenizer: Any, controls: frozenset[str]) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError("the chat spells a control token, which only a model with a tokenizer.json keeps as text")
        self._backend = backend = copy(tokenizer.backend_tokenizer)
        added = backend.get_added_tokens_decoder()
        self._controls = {id: token for id, token in added.items() if token.special or token.content in controls}
        self._aliases = {token.content: f"{_ALIAS}:{id}:" for id, token in self._controls.items()}
        self._spelt = re.compile("|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))))
        self._starts = _starts(controls - {PLACE})
        backend.no_padding()
        backend.no_truncation()
        backend.add_special_tokens([_like(token, token.content, True) for token in self._controls.values()])
        backend.add_tokens([_like(token, self._aliases[token.content], False) for token in self._controls.values()])
        backend.encode_special_tokens = True
        self._ids = {backend.token_to_id(self._aliases[token.content]): id for id, token in self._controls.items()}

    def encode(self, escaped: str, add_special_tokens: bool = False) -> list[int]:
        """The control tokens that are whole become tokens, and those that are escaped text."""
        text = unescaped(self._spelt.sub(lambda found: self._aliases[found[0]], escaped))
        encoding, ids = self._backend.encode(text, add_special_tokens=add_special_tokens), list[int]()
        for id, is_added, (start, end) in zip(
            encoding.ids, encoding.special_tokens_mask, encoding.offsets, strict=True
        ):
            if id in self._controls and not is_added and self._controls[id].content in text[start:end]:
                # A SentencePiece vocabulary has its control tokens among its ordinary pieces too.
                ids += [
                    piece.id for letter in self._controls[id].content for piece in self._backend.model.tokenize(letter)
                ]
            else:
                ids.append(self._ids.get(id, id))
        return ids

    def encode_text(self, text: str) -> list[int]:
        """Tokenizes text that holds no control token, whatever it spells."""
        return self.encode(_escaped(text, self._starts))


def _like(token: Any, content: str, special: bool) -> Any:
    flags = {name: getattr(token, name) for name in ("lstrip", "rstrip", "normalized")}
    return type(token)(content, special=special, **flags)


plain_tokenizer = lru_cache(maxsize=4)(PlainTokenizer)
"""A copy takes a second and some 100 MB, so it is made only when needed, and a model's templates share it."""
