"""The limits on a JSON schema or a regex that is to become a grammar. Each is checked in time linear in its size."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from sapwood.core.errors import InputError

MAX_NESTING = 120
"""Of JSON's brackets. llguidance reads no more than 128."""
MAX_DEPTH = 400
"""Of schemas within schemas, where following a `$ref` is a level too. llguidance recurses once for each."""
MAX_SCHEMA_LENGTH = 1_000_000
MAX_GRAMMAR_LENGTH = 4_000_000
MAX_REGEX_LENGTH = 100_000
MAX_COUNT = 100_000
"""Of the items, properties or characters that a schema may demand, and of the items that it may count up to."""

_COUNTS = ("minItems", "maxItems", "minLength", "minProperties")
_BY_NAME = ("properties", "patternProperties")
_IN_PLACE = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def check_nesting(value: Any, what: str) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        groups = (x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list | tuple))
        if not (level := [item for group in groups for item in group if isinstance(item, dict | list | tuple)]):
            return
        level = list({id(item): item for item in level}.values())  # Python's objects may share parts
    raise InputError(f"{what} is nested more than {MAX_NESTING} levels deep")


def check_regex(pattern: str, what: str) -> None:
    if len(pattern) > MAX_REGEX_LENGTH:
        raise InputError(f"{what} has {len(pattern):,} characters, and the limit is {MAX_REGEX_LENGTH:,}")
    if any(len(least) > 9 or int(least) > MAX_COUNT for least in re.findall(r"(?<![\\xuU])\{([0-9]+)[,}]", pattern)):
        raise InputError(f"{what} repeats something more than {MAX_COUNT:,} times")


def check_schema(schema: Mapping[str, Any], what: str) -> int:
    """Returns the schema's length as JSON."""
    try:
        text = json.dumps(dict(schema), allow_nan=False)
    except RecursionError:
        raise InputError(f"{what} is nested more than {MAX_NESTING} levels deep") from None
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} is not JSON: {error}") from None
    if len(text) > MAX_SCHEMA_LENGTH:
        raise InputError(f"{what} has {len(text):,} characters, and the limit is {MAX_SCHEMA_LENGTH:,}")
    _check_text(text, what)
    return len(text)


@lru_cache(maxsize=256)  # every sample of a step may bring the same schema
def _check_text(text: str, what: str) -> None:
    root, heights = json.loads(text), dict[int, int]()
    check_nesting(root, what)

    def visit(schema: Mapping[str, Any], depth: int) -> int:
        """The levels from `schema` down. One that refers to a schema around it ends there."""
        if depth + heights.get(id(schema), 1) > MAX_DEPTH:
            raise InputError(f"{what} is nested more than {MAX_DEPTH} levels deep, counting each $ref")
        if id(schema) not in heights:
            heights[id(schema)], below = 0, 0
            _check_keywords(schema, what)
            for part in _parts(schema, root):
                below = max(below, visit(part, depth + 1))
            heights[id(schema)] = below + 1
        return heights[id(schema)]

    visit(root, 0)


def _check_keywords(schema: Mapping[str, Any], what: str) -> None:
    for keyword in _COUNTS:
        if isinstance(count := schema.get(keyword), int | float) and count > MAX_COUNT:
            raise InputError(f"{what} has a {keyword} of {count!s:.30}, and the limit is {MAX_COUNT:,}")
    if isinstance(pattern := schema.get("pattern"), str):
        check_regex(pattern, f"a pattern in {what}")


def _parts(schema: Mapping[str, Any], root: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    if isinstance(reference := schema.get("$ref"), str) and (target := referred(reference, root)):
        yield target
    for keyword, value in schema.items():
        if keyword in _BY_NAME and isinstance(value, dict):
            yield from (part for part in value.values() if isinstance(part, dict))
        elif keyword in _IN_PLACE:
            yield from (part for part in (value if isinstance(value, list) else [value]) if isinstance(part, dict))


def referred(reference: str, root: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The part of `root` that a `$ref` points to, if there is one. Nothing is fetched."""
    found: Any = root
    for step in reference.partition("#")[2].split("/")[1:]:
        step = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(found, list) and re.fullmatch("[0-9]{1,9}", step) and int(step) < len(found):
            found = found[int(step)]
        else:
            found = found.get(step) if isinstance(found, Mapping) else None
    return found if isinstance(found, Mapping) and "#" in reference else None
