"""What a tool's JSON schema says of its arguments, for the syntaxes that are not JSON."""

from collections.abc import Mapping
from functools import cache, cached_property
from typing import Any

from sapwood.core.errors import InputError
from sapwood.core.schema_limits import referred

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
EVERY_TYPE = (*_TYPES.values(), "null")
MAX_BRANCHES, MAX_VALUES = 5000, 50_000
_MAX_DEPTH = 16
"""Of references and unions, which may be circular."""


def json_type(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def alternatives(schema: Any, root: Mapping[str, Any]) -> list[dict[str, Any]]:
    """`schema` as a union of schemas that have one `type` each. `root` holds what a `$ref` points to."""
    found, waiting = list[dict[str, Any]](), [(schema, 0)]
    for _ in range(MAX_BRANCHES):
        part, depth = waiting.pop()
        part = dict(part) if isinstance(part, Mapping) and depth < _MAX_DEPTH else {}
        if (branches := _branches(part, root)) is None:
            found += _by_type(part)
        else:
            waiting += [(branch, depth + 1) for branch in reversed(branches)]
        if not waiting:
            return found
        if len(found) > MAX_VALUES or len(waiting) > MAX_BRANCHES:
            break
    raise InputError(f"a tool's schema has a union of over {MAX_BRANCHES:,} branches or {MAX_VALUES:,} values")


def _branches(schema: dict[str, Any], root: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """What a reference or a union stands for, or None for any other schema. That keyword is taken out of `schema`."""
    if isinstance(reference := schema.pop("$ref", None), str):
        return [{**(referred(reference, root) or {}), **schema}]
    for keyword in ("anyOf", "oneOf", "allOf"):
        if isinstance(parts := schema.get(keyword), list) and (keyword != "allOf" or len(parts) == 1):
            del schema[keyword]
            return [schema | part for part in parts if isinstance(part, dict)]
    return None


def _by_type(schema: dict[str, Any]) -> list[dict[str, Any]]:
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        return [{"type": json_type(value), "const": value} for value in values]
    types = schema.get("type", "object" if "properties" in schema else EVERY_TYPE)
    return [schema | {"type": str(name)} for name in (types if isinstance(types, list | tuple) else [types])]


class ArgumentTypes:
    """The types that one tool's arguments may have. Where the schema is too large to tell, they may have any."""

    def __init__(self, schema: Mapping[str, Any] | None = None) -> None:
        self._schema = schema or {}
        self.of = cache(self._of)

    def _of(self, name: str) -> set[str]:
        listed = (one.get("properties") for one in reversed(self._objects))
        own: Any = next(
            (properties[name] for properties in listed if isinstance(properties, dict) and name in properties), {}
        )
        types = {one["type"] for one in self._alternatives(own)}
        return types | ({"integer"} if "number" in types else set())

    @cached_property
    def _objects(self) -> list[dict[str, Any]]:
        return self._alternatives(self._schema)

    def _alternatives(self, schema: Any) -> list[dict[str, Any]]:
        try:
            return alternatives(schema, self._schema)
        except InputError:
            return _by_type({})
