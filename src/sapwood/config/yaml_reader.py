"""Builds plain data from libyaml's events, and stops at a limit. Plain values follow YAML 1.2.

`yaml.load` would first build the whole document, however large or deep.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, pairwise
from typing import Any

import yaml
from yaml.constructor import SafeConstructor

from sapwood.config.budget import MAX_DIGITS, VALUE_SIZE, Budget, LimitError
from sapwood.core.limits import MAX_DEPTH, too_deep

PLAIN_VALUES = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"-?(?:0|[1-9][0-9]*+)",  # 007 stays text, and +1 is a float, which keeps its sign as text
    "float": r"[-+]?(?:(?:0|[1-9][0-9]*+)(?:\.[0-9]*+)?|\.[0-9]++)(?:[eE][-+]?[0-9]++)?",
    "merge": r"<<",
}
PLAIN_VALUE = re.compile("|".join(f"(?P<{tag}>{pattern})" for tag, pattern in PLAIN_VALUES.items()))
TAG_PREFIX = "tag:yaml.org,2002:"
_FLOW_DEPTH = {
    yaml.FlowMappingStartToken: 1,
    yaml.FlowSequenceStartToken: 1,
    yaml.FlowMappingEndToken: -1,
    yaml.FlowSequenceEndToken: -1,
}
_COLON = "\ufdd1"
"""Stands for a colon that a bracket or a comma follows."""
_BACKSLASH = "\ufdd0"
"""Stands for the backslash of an escaped surrogate, which JSON writes for an emoji and libyaml refuses."""


class TypedFloat(float):
    """Remembers how it was typed, for a key that turns out to be text: an answer of 3.10 is not 3.1."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


class YamlReader:
    def __init__(self, text: str, name: str, budget: Budget) -> None:
        unpaired = text.replace("\\\\", "\0")  # two backslashes begin no escape, and YAML has no NUL
        text = re.sub(r"\\(?=u[dD][89a-fA-F])", _BACKSLASH, unpaired).replace("\0", "\\\\")
        self._text = _with_colons_spaced(text, max_tokens=3 * budget.max_size // VALUE_SIZE)
        self._events: Iterator[Any] = yaml.parse(self._text, yaml.CSafeLoader)
        self._name, self._budget = name, budget
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._unfinished: set[str | None] = set()
        self._end = 0

    @property
    def rest(self) -> str:
        """What follows the value that was read, such as a comment."""
        return self._text[self._end :].strip()

    def read(self) -> Any:
        next(self._events)  # the stream starts
        if isinstance(next(self._events), yaml.StreamEndEvent):
            return None
        value = self._value(next(self._events), 0)
        next(self._events)  # the document ends
        if not isinstance(event := next(self._events), yaml.StreamEndEvent):
            raise _syntax_error(event, "a config is one document, and another starts here")
        return value

    def _value(self, event: Any, depth: int) -> Any:
        kind, before = type(event), self._budget.size
        if kind is yaml.AliasEvent:
            if event.anchor in self._unfinished:  # it holds itself
                raise LimitError(too_deep(self._name))
            if event.anchor not in self._anchors:
                raise _syntax_error(event, "this * names no anchor. If it is text, put it in quotes")
            value, size = self._anchors[event.anchor]
            self._budget.add_size(self._name, size)
            return value
        self._budget.add_size(self._name, VALUE_SIZE * (depth > 0) + len(getattr(event, "value", "")))
        self._unfinished.add(event.anchor)
        if kind is yaml.ScalarEvent:
            value, self._end = _scalar(event), event.end_mark.index
        elif depth >= MAX_DEPTH:
            raise LimitError(too_deep(self._name))
        elif event.tag not in (None, "!", f"{TAG_PREFIX}map", f"{TAG_PREFIX}seq"):
            raise _syntax_error(event, f"the tag {event.tag} is not supported")
        elif kind is yaml.SequenceStartEvent:
            value = [self._value(item, depth + 1) for item in self._until(yaml.SequenceEndEvent)]
        else:
            value = self._mapping(depth + 1)
        if event.anchor:
            self._unfinished.discard(event.anchor)
            self._anchors[event.anchor] = value, self._budget.size - before
        return value

    def _until(self, end: Any) -> Iterator[Any]:
        while not isinstance(event := next(self._events), end):
            yield event
        self._end = event.end_mark.index

    def _mapping(self, depth: int) -> dict[Any, Any]:
        own: dict[Any, Any] = {}
        inherited: dict[Any, Any] = {}
        seen = set[str]()
        for event in self._until(yaml.MappingEndEvent):
            key = self._value(event, depth)
            if isinstance(key, dict | list):
                raise _syntax_error(event, "a key must be plain text. If this is a template, put it in quotes")
            is_merge = key == "<<" and not getattr(event, "style", None)
            if not is_merge and (key in own or str(key) in seen):
                raise _syntax_error(event, f"the key {key!s:.100} is set twice")
            value = self._value(next(self._events), depth)
            if is_merge:
                for parent in reversed(value) if isinstance(value, list) else [value]:
                    if not isinstance(parent, dict):
                        raise _syntax_error(event, "<< merges a set of keys and values, or a list of them")
                    inherited |= parent
            else:
                own[key] = value
                seen.add(str(key))
        return inherited | own


def _with_colons_spaced(text: str, max_tokens: int) -> str:
    """Turns `{a:[1]}`, which libyaml refuses, into `{a: [1]}`. Its scanner tells such a colon from one inside text."""
    masked, count = re.subn(r"""(?<=[^\s"']):(?=[][{},])""", _COLON, text)
    ends, depth = [], 0
    with suppress(yaml.YAMLError):  # the parser reports it
        for token in islice(yaml.scan(masked, yaml.CSafeLoader), max_tokens if count else 0):
            if (depth := depth + _FLOW_DEPTH.get(type(token), 0)) > MAX_DEPTH:
                break
            if depth and type(token) is yaml.ScalarToken and token.plain and token.value.endswith(_COLON):
                ends.append(token.end_mark.index)
    return " ".join(text[start:end] for start, end in pairwise([0, *ends, len(text)]))


def _scalar(event: Any) -> Any:
    text = event.value
    if not text.isascii():
        text = _with_surrogates_joined(event)
    if event.tag in (None, "!"):
        tag = found.lastgroup if not event.style and (found := PLAIN_VALUE.fullmatch(text)) else "str"
    else:
        tag = event.tag.removeprefix(TAG_PREFIX)
    if tag in ("str", "merge"):
        return text
    if tag in ("int", "float") and len(text) > MAX_DIGITS:
        raise _syntax_error(event, f"a number can have at most {MAX_DIGITS:,} digits. If it is text, put it in quotes")
    if tag not in (*PLAIN_VALUES, "binary", "timestamp"):
        raise _syntax_error(event, f"the tag {event.tag:.100} is not supported")
    try:
        if tag == "float" or (tag == "int" and not event.tag):
            return TypedFloat(text) if tag == "float" else int(text)
        return SafeConstructor().construct_object(yaml.ScalarNode(f"{TAG_PREFIX}{tag}", text, event.start_mark))
    except (ValueError, LookupError, AttributeError):  # PyYAML lets Python's own errors through, as for `!!int x`
        raise _syntax_error(event, f"this is not a valid {tag}") from None


def _with_surrogates_joined(event: Any) -> str:
    text = event.value
    if event.style == '"':
        text = re.sub(rf"{_BACKSLASH}u([0-9a-fA-F]{{4}})", lambda found: chr(int(found[1], 16)), text)
    try:
        return re.sub(rf"{_BACKSLASH}(?=u[dD])", r"\\", text).encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeDecodeError:
        raise _syntax_error(event, "this is half of a character") from None


def _syntax_error(event: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
