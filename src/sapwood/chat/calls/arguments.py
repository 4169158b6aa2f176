"""The syntaxes in which models write a tool call's arguments. Each is read into JSON."""

import ast
import json
import math
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

from sapwood.chat.calls.schemas import EVERY_TYPE, ArgumentTypes, json_type
from sapwood.core.errors import InputError
from sapwood.core.schema_limits import check_nesting

Read = tuple[str, int] | None
"""The arguments as JSON and where they end, or None if they are cut off or malformed."""
Constants = tuple[str, str, str]
"""How true, false and null are spelt."""
JSON_CONSTANTS = ("true", "false", "null")
_KEY = r"[^\s=,()<>\"']++(?: [^\s=,()<>\"']++)*+"


def loose(literal: str) -> str:
    """A pattern for `literal` with any spacing between its words and punctuation."""
    return r"\s*+".join(map(re.escape, re.findall(r"\w+|\S", literal)))


@dataclass(frozen=True)
class Json:
    """`{"city": "Oslo"}`"""

    name = "JSON"

    def learn(self, text: str, key: str, value: str) -> tuple[Self, int, int] | None:
        """This syntax as `text` spells it, and the span in which it has that one argument. None if it isn't there."""
        return _found(self, re.search(re.escape(json.dumps({key: value})), text))

    def read(self, text: str, start: int, types: ArgumentTypes, follows: str) -> Read:
        """`follows` is a pattern for what comes after a call's last argument."""
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
            check_nesting(value, "an argument")
        except (InputError, ValueError, RecursionError):
            return None
        return text[start:end], end

    def write(self, arguments: str) -> str:
        return arguments


@dataclass(frozen=True)
class Tags:
    """`before KEY between VALUE after`, for each argument. A string has no quotes, so the schema tells its type."""

    not_in_keys = "<>\n"
    name: str
    before: str
    between: str
    after: str
    between_other: str | None = None
    """Replaces `between` for a value that isn't a string, where the syntax marks that."""
    constants: Constants = JSON_CONSTANTS

    def learn(self, text: str, key: str, value: str) -> tuple[Self, int, int] | None:
        pattern = rf"{loose(self.before)}{key}({loose(self.between)}\s*){value}(\s*{loose(self.after)}\s*)"
        found = re.search(pattern, text)
        return found and _found(replace(self, between=found[1], after=found[2]), found)

    def read(self, text: str, start: int, types: ArgumentTypes, follows: str) -> Read:
        lead, trail = self.between[len(self.between.rstrip()) :], self.after[: -len(self.after.lstrip())]
        between = f"({loose(self.between)})" + (f"|{loose(self.between_other)}" if self.between_other else "")
        head = re.compile(rf"\s*+{loose(self.before)}([^<>\n]+?)(?:{between})")
        # A value may hold its own closing tag, so the one that ends it is the one that the call goes on from.
        tail = re.compile(rf"{loose(self.after)}(?=\s*+(?:{loose(self.before)}|{follows}))")
        arguments = {}
        while (opened := head.match(text, start)) and (closed := tail.search(text, opened.end())):
            key, value = opened[1].strip(), text[opened.end() : closed.start()].removeprefix(lead).removesuffix(trail)
            own = ({"string"} if opened[2] else set(EVERY_TYPE)) if self.between_other else types.of(key)
            arguments[key], start = _typed(value, own), closed.end()
        return _ended(arguments, text, start, follows)


@dataclass(frozen=True)
class Python:
    """`city="Oslo", days=2`"""

    name, not_in_keys = "Python", "=,()<>\"'\n"
    quote: str = '"'
    escapes: bool = True
    """Whether a string's quotes and backslashes are escaped."""
    constants: Constants = ("True", "False", "None")

    def learn(self, text: str, key: str, value: str) -> tuple[Self, int, int] | None:
        found = re.search(rf"(?<=\(){key}=(['\"]){value}\1(?=\))", text)
        return found and _found(replace(self, quote=found[1]), found)

    def read(self, text: str, start: int, types: ArgumentTypes, follows: str) -> Read:
        head, arguments = re.compile(rf"\s*+({_KEY})\s*+=\s*+"), {}
        unescaped = re.compile(rf"(['\"])(.*?)\1(?=\s*+(?:,\s*+{_KEY}\s*+=|,?\s*+(?:{follows})))", re.DOTALL)
        while opened := head.match(text, start):
            if not self.escapes and text.startswith(("'", '"'), opened.end()):
                if not (string := unescaped.match(text, opened.end())):
                    return None
                arguments[opened[1]], start = string[2], string.end()
            else:
                start = _value_end(text, opened.end(), _QUOTED)
                try:
                    arguments[opened[1]] = _literal(text[opened.end() : start])
                except ValueError:
                    return None
            start += text.startswith(",", start)
        return _ended(arguments, text, start, follows)

    def write(self, arguments: str) -> str:
        def spelt(value: Any) -> str:
            written = json.dumps(value, ensure_ascii=False)
            return dict(zip(JSON_CONSTANTS, self.constants, strict=True)).get(written, written)

        return ", ".join(f"{key}={spelt(value)}" for key, value in json.loads(arguments).items())


@dataclass(frozen=True)
class BareKeys:
    """JSON with no quotes around its keys, and `quote` around its strings, in which nothing is escaped."""

    not_in_keys = "{}[],:"
    name: str
    quote: str
    constants: Constants = JSON_CONSTANTS

    def learn(self, text: str, key: str, value: str) -> tuple[Self, int, int] | None:
        return _found(self, re.search(re.escape(f"{{{key}:{self.quote}{value}{self.quote}}}"), text))

    def read(self, text: str, start: int, types: ArgumentTypes, follows: str) -> Read:
        string = "{0}(?s:(.*?)){0}".format(re.escape(self.quote))
        end = _value_end(text, start, string, one_group=True)

        def quoted(found: re.Match[str]) -> str:
            return json.dumps(found[2].strip() if found[1] is None else found[1], ensure_ascii=False)

        key = rf"(?<=[{{,])((?:(?!{re.escape(self.quote)})[^{{}}\[\],:])+)(?=:)"
        try:
            arguments = _literal(re.sub(f"{string}|{key}", quoted, text[start:end]))
        except ValueError:
            return None
        return (_as_json(arguments), end) if isinstance(arguments, dict) else None


Syntax = Json | Tags | Python | BareKeys
_QUOTED = r"""(?s:"{3}.*?(?:"{3}|\Z)|'{3}.*?(?:'{3}|\Z)|"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?)"""
"""A string that is never closed takes the rest of the text, which would otherwise be searched again from each quote."""


def _found(syntax: Any, found: re.Match[str] | None) -> tuple[Any, int, int] | None:
    return found and (syntax, *found.span())


def _ended(arguments: Mapping[str, Any], text: str, end: int, follows: str) -> Read:
    """With nothing to mark their end, a call that was cut off between two arguments would pass for whole."""
    return (_as_json(arguments), end) if re.compile(rf"\s*+(?:{follows})").match(text, end) else None


def _as_json(arguments: Mapping[str, Any]) -> str:
    """Half of a character, which a model can write as an escape, stays one: it has no UTF-8."""
    return json.dumps(arguments, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _value_end(text: str, start: int, string: str, one_group: bool = False) -> int:
    """The first comma or closing bracket outside every string and bracket; with `one_group`, its own bracket's end."""
    depth = 0
    for found in re.compile(rf"{string}|[][(){{}},]").finditer(text, start):
        depth += (found[0] in ("(", "[", "{")) - (found[0] in (")", "]", "}"))
        if depth < 0 or (not depth and found[0] == ","):
            return found.start()
        if not depth and one_group:
            return found.end()
    return len(text)


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(json.loads(node.id)) if node.id in JSON_CONSTANTS else node


def _literal(text: str) -> Any:
    """A JSON value, written as JSON, as Python or as a mix, which is what templates do. Nothing is run.

    A number too large for a float becomes the largest one, since JSON has no infinity.
    """
    try:
        try:
            value = json.loads(text, strict=False, parse_constant=_refuse)
        except ValueError:
            value = ast.literal_eval(_JsonConstants().visit(ast.parse(_one_line(text.strip()), mode="eval")))
        check_nesting(value, "an argument")
        return json.loads(json.dumps(value), parse_constant=lambda name: math.copysign(sys.float_info.max, float(name)))
    except (InputError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError) as error:
        raise ValueError(error) from None


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def _one_line(text: str) -> str:
    """Escapes the line breaks within strings, which Python allows only between triple quotes."""
    return re.sub(_QUOTED, lambda found: found[0].replace("\n", r"\n").replace("\r", r"\r"), text)


def _typed(text: str, types: set[str]) -> Any:
    """Text stays text, unless it spells a value of another of the `types`."""
    if types == {"string"}:
        return text
    try:
        value = _literal(text)
    except ValueError:
        return text
    return value if not isinstance(value, str) and ("string" not in types or json_type(value) in types) else text
