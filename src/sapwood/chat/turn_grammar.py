"""The Lark grammar of a turn that must call a tool or fit a schema."""

import json
import re
from collections.abc import Mapping
from typing import Any

from sapwood.chat.formats import CallFormat
from sapwood.chat.turn import Schema, Turn
from sapwood.core.records import JSON_LAYOUT


def turn_grammar(turn: Turn, calls: CallFormat, added_tokens: Mapping[str, int]) -> str | None:
    """`added_tokens` are matched by id, since a grammar can't spell one out as text."""
    if not turn.required and turn.schema is None:
        return None

    def literal(text: str) -> str:
        present = sorted((token for token in added_tokens if token.strip() and token in text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        quoted = {part: json.dumps(part, ensure_ascii=False) for part in parts}
        return " ".join(f"<[{added_tokens[part]}]>" if part in present else quoted[part] for part in parts if part)

    starts, rules = [], []
    if tools := turn.tools:
        more = f"({literal(calls.joint)} call)*" if turn.parallel and calls.joint else ""
        starts.append(f"{literal(calls.open)} call {more} {literal(calls.close)}")
        options = (f"{literal(tool.name + calls.middle)} arguments_{i}" for i, tool in enumerate(tools))
        rules.append("call: " + " | ".join(options))
        for i, tool in enumerate(tools):
            an_object = Schema({"type": "object", **tool.parameters.body}, tool.parameters.strict)
            rules.append(f"arguments_{i}: {_json_rule(an_object)}")
    if turn.schema is not None and not turn.required:
        starts.append("answer")
        rules.append(f"answer: {_json_rule(turn.schema)}")
    return "\n".join(["start: " + " | ".join(starts), *rules])


def _json_rule(schema: Schema) -> str:
    # Forbidding extra properties in each part of an allOf would leave nothing that fits them all.
    body = dict(schema.body) if '"allOf"' in json.dumps(schema.body) else _forbid_extra_properties(dict(schema.body))
    return "%json " + json.dumps(body | {"x-guidance": JSON_LAYOUT | {"lenient": not schema.strict}})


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
