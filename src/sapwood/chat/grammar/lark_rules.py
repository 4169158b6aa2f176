"""`Rules`: builds a grammar in llguidance's Lark, one rule at a time."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from sapwood.chat.turn import Schema
from sapwood.core.errors import InputError
from sapwood.core.records import JSON_LAYOUT
from sapwood.core.schema_limits import MAX_GRAMMAR_LENGTH


class Rules:
    """Each method gives an expression for use in another rule."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added_tokens = added_tokens
        self._rules: list[str] = []
        self._names: dict[str, str] = {}
        self._length = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def add(self, body: str, prefix: str = "rule") -> str:
        """A `prefix` in capitals makes a terminal, which is matched as one regular expression."""
        return self.once(prefix + body, lambda: body, prefix)

    def once(self, key: str, body: Callable[[], str], prefix: str = "rule") -> str:
        """The rule that is known by `key`. Its `body` may refer to it."""
        if key not in self._names:
            self._names[key] = name = f"{prefix}_{len(self._names)}"
            self._rules.append(f"{name}: {body()}")
        self._length += len(key)  # a rule that is known has still been worked out again, so it counts
        if self._length > MAX_GRAMMAR_LENGTH:
            raise InputError(f"the schemas expand to a grammar of over {MAX_GRAMMAR_LENGTH:,} characters")
        return self._names[key]

    def pieces(self, text: str) -> list[str | int]:
        """Splits text at added tokens, which become their ids: a grammar can't spell one out."""
        present = sorted((x for x in self._added_tokens if x.strip() and x in text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        return [self._added_tokens[part] if part in present else part for part in parts if part]

    def literal(self, text: str) -> str:
        return self.joined(self.pieces(text))

    def joined(self, pieces: list[str | int]) -> str:
        return " ".join(quoted(piece) if isinstance(piece, str) else f"<[{piece}]>" for piece in pieces)

    def json(self, schema: Schema) -> str:
        # Forbidding extra properties in each part of an allOf would leave nothing that fits them all.
        body = (
            dict(schema.body) if '"allOf"' in json.dumps(schema.body) else _forbid_extra_properties(dict(schema.body))
        )
        return self.add("%json " + json.dumps(body | {"x-guidance": JSON_LAYOUT | {"lenient": not schema.strict}}))


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _forbid_extra_properties(schema: Any) -> Any:
    """Defaults `additionalProperties` to false where properties are listed. A small model would invent others."""
    if isinstance(schema, list):
        return [_forbid_extra_properties(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    closed = dict(schema)
    for key, value in schema.items():
        if key in ("properties", "$defs", "definitions") and isinstance(value, dict):
            closed[key] = {name: _forbid_extra_properties(part) for name, part in value.items()}
        elif key in ("items", "prefixItems") or (key in ("anyOf", "oneOf") and "properties" not in schema):
            closed[key] = _forbid_extra_properties(value)
    listed, required = schema.get("properties"), schema.get("required", [])
    stands_alone = schema.keys().isdisjoint({"anyOf", "oneOf", "$ref", "minProperties"})
    is_plain = isinstance(listed, dict) and isinstance(required, list) and stands_alone
    if is_plain and set(map(str, required)) <= {*schema["properties"]}:
        closed.setdefault("additionalProperties", False)
    return closed
