"""What a tool's JSON schema says of its arguments, for the syntaxes that are not JSON."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
EVERY_TYPE = (*_TYPES.values(), "null")
_MAX_DEPTH = 16
"""Of references and unions, which may be circular."""


def json_type(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def alternatives(schema: Any, root: Mapping[str, Any], depth: int = 0) -> list[dict[str, Any]]:
    """`schema` as a union of schemas that have one `type` each. `root` holds what a `$ref` points to."""
    schema = dict(schema) if isinstance(schema, Mapping) and depth < _MAX_DEPTH else {}
    if isinstance(reference := schema.pop("$ref", None), str):
        return alternatives(_referred(reference, root) | schema, root, depth + 1)
    for keyword in ("anyOf", "oneOf", "allOf"):
        if isinstance(parts := schema.get(keyword), list) and (keyword != "allOf" or len(parts) == 1):
            del schema[keyword]
            merged = (schema | part for part in parts if isinstance(part, dict))
            return [one for part in merged for one in alternatives(part, root, depth + 1)]
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        return [{"type": json_type(value), "const": value} for value in values]
    types = schema.get("type", "object" if "properties" in schema else EVERY_TYPE)
    return [schema | {"type": str(name)} for name in (types if isinstance(types, list | tuple) else [types])]


def types_of(schema: Any, root: Mapping[str, Any]) -> set[str]:
    types = {one["type"] for one in alternatives(schema, root)}
    return types | ({"integer"} if "number" in types else set())


def properties_of(schema: Mapping[str, Any]) -> dict[str, Any]:
    listed = (one.get("properties") for one in alternatives(schema, schema))
    return {name: part for properties in listed if isinstance(properties, dict) for name, part in properties.items()}


def _referred(reference: str, root: Mapping[str, Any]) -> dict[str, Any]:
    found: Any = root
    for step in reference.split("/")[1:]:
        found = found.get(unquote(step)) if isinstance(found, Mapping) else None
    return dict(found) if isinstance(found, Mapping) else {}
