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
MAX_DEPTH = 800
"""Of schemas within schemas, where a `$ref` is a level too. llguidance overflows 8 MB of stack by 2,000."""
MAX_SCHEMA_LENGTH = 1_000_000
MAX_GRAMMAR_LENGTH = 4_000_000
MAX_REGEX_LENGTH = 100_000
MAX_COUNT = 100_000
"""Of the items, properties or characters that a schema may demand. An upper bound costs nothing, so it has no limit."""

_COUNTS = ("minItems", "minLength", "minProperties")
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
    counts = re.findall(r"\\(?:[xuU]\{|.)|\{([0-9]+)[,}]", pattern)  # an escape, such as \x{41}, gives ""
    if any(len(least) > 9 or int(least or 0) > MAX_COUNT for least in counts):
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
    root = json.loads(text)
    check_nesting(root, what)
    _check_keywords(root, what)
    # A depth-first search. `heights` has the levels known so far from each schema down, itself included.
    path, heights = [(root, _parts(root, root))], {id(root): 1}
    around = {id(root)}
    while path:
        schema, parts = path[-1]
        if (part := next(parts, None)) is None:
            around.remove(id(path.pop()[0]))
            if path:
                heights[id(path[-1][0])] = max(heights[id(path[-1][0])], heights[id(schema)] + 1)
        elif id(part) in around:  # a recursive reference adds no level
            continue
        elif len(path) + heights.get(id(part), 1) > MAX_DEPTH:
            raise InputError(f"{what} is nested more than {MAX_DEPTH} levels deep, counting each $ref")
        elif id(part) in heights:
            heights[id(schema)] = max(heights[id(schema)], heights[id(part)] + 1)
        else:
            _check_keywords(part, what)
            path.append((part, _parts(part, root)))
            heights[id(part)] = 1
            around.add(id(part))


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
