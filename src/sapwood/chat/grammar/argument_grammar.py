"""Constrains a tool call's arguments to the tool's schema, in the model's own syntax."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.chat.calls.arguments import JSON_CONSTANTS, BareKeys, Json, Python, Syntax, Tags
from sapwood.chat.calls.schemas import alternatives
from sapwood.chat.grammar.lark_rules import Rules, quoted
from sapwood.chat.turn import Schema, ToolSpec
from sapwood.core.errors import InputError
from sapwood.core.schema_limits import referred

_ANY_TEXT = "/(?s:.*)/"
_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_]*/"
_UNENFORCED = ("allOf", "format", "maxProperties", "minProperties", "not", "patternProperties", "prefixItems")


def arguments_rule(syntax: Syntax, tool: ToolSpec, rules: Rules) -> str:
    schema = Schema({"type": "object", **tool.parameters.body}, tool.parameters.strict)
    if isinstance(syntax, Json):
        return rules.json(schema)
    return _Arguments(syntax, tool.name, schema, rules).rule()


@dataclass(frozen=True)
class _Arguments:
    syntax: Tags | Python | BareKeys
    tool: str
    root: Schema
    rules: Rules

    def rule(self) -> str:
        objects = alternatives(self.root.body, self.root.body)
        if isinstance(self.syntax, BareKeys):
            return self._either([self._bare_object(schema) for schema in objects])
        if isinstance(self.syntax, Python):
            return self._either([self._members(x, ", ", lambda key, y: f'{key} "=" {self._value(y)}') for x in objects])
        return self._either([self._members(schema, "", self._tagged) for schema in objects])

    def _either(self, options: Sequence[str]) -> str:
        if not options:
            raise InputError(f"no value fits a part of the schema of {self.tool}")
        return self.rules.add(" | ".join(option or '""' for option in options))

    def _alternatives(self, schema: Any) -> list[dict[str, Any]]:
        """Constant strings are gathered in one `enum`, which is one terminal: llguidance follows only 2,000 rules."""
        others, words = [], []
        for one in alternatives(schema, self.root.body):
            if isinstance(one.get("const"), str):
                words.append(one["const"])
            else:
                others.append({key: value for key, value in one.items() if key != "enum"})
        return others + [{"type": "string", "enum": words}] * bool(words)

    def _members(self, schema: dict[str, Any], separator: str, member: Callable[[str, Any], str]) -> str:
        """An object's properties in order, the optional ones or not. One that lists none may have any."""
        self._check(schema)
        rules, comma = self.rules, self.rules.literal(separator)
        listed, required = schema.get("properties"), schema.get("required", [])
        if not isinstance(listed, dict | None) or not isinstance(required, list):
            raise InputError(f"in the schema of {self.tool}, properties must be an object and required a list")
        if listed is None and not required and (others := schema.get("additionalProperties", {})) is not False:
            any_member = rules.add(member(_ANY_KEY, others))
            return f"({any_member} ({comma} {any_member})*)?"
        properties: dict[str, Any] = dict(listed or {})
        properties |= {str(name): {} for name in required if str(name) not in properties}
        names = sorted(properties, key=str.lower) if isinstance(self.syntax, BareKeys) else list(properties)
        first = rest = ""  # the members from here on: if none came before, and if some did
        for name in reversed(names):
            if set(name) & set(self.syntax.not_in_keys):
                raise InputError(f"{self.tool} has the argument {name!r}, whose name this model's syntax can't hold")
            own = rules.add(member(quoted(name), properties[name]))
            skipped = [] if name in required else [first]
            first = self._either([f"{own} {rest}", *skipped])
            rest = rules.add(f"({comma} {own}){'?' * len(skipped)} {rest}")
        return first

    def _tagged(self, key: str, schema: Any) -> str:
        syntax, literal, values = self.syntax, self.rules.literal, []
        assert isinstance(syntax, Tags)
        for one in self._alternatives(schema):
            if one["type"] == "string":
                values.append(f"{literal(syntax.between)} {self._bare_string(one, syntax.after)}")
            else:
                between = syntax.between_other or syntax.between
                values.append(f"{literal(between)} {self._other(one)} {literal(syntax.after)}")
        return f"{literal(syntax.before)} {key} {self._either(values)}"

    def _value(self, schema: Any) -> str:
        def options() -> str:
            each = self._alternatives(schema)
            return self._either([self._string(one) if one["type"] == "string" else self._other(one) for one in each])

        return self.rules.once(f"{self.tool} {json.dumps(schema)}", options)

    def _string(self, schema: dict[str, Any]) -> str:
        syntax = self.syntax
        assert not isinstance(syntax, Tags)
        if isinstance(syntax, BareKeys) or not syntax.escapes:
            return f"{self.rules.literal(syntax.quote)} {self._bare_string(schema, syntax.quote)}"
        if syntax.quote == '"':
            return self._json(schema)
        if "enum" in schema:
            words = ("'" + quoted(word)[1:-1].replace("'", r"\'") + "'" for word in schema["enum"])
            return self.rules.add(" | ".join(map(quoted, words)), "TEXT")
        character = r"[^'\\\x00-\x1f]" + ("" if "pattern" in schema else r"|\\['\\nrt]")
        return self.rules.add(f'"\'" ({self._text(schema, character)}) "\'"', "TEXT")

    def _bare_string(self, schema: dict[str, Any], closer: str) -> str:
        """A string with no escapes, and then `closer`, whose mark the string can't hold."""
        if "enum" in schema:
            text = " | ".join(map(quoted, schema["enum"]))
        else:
            text = f"{self._text(schema, '(?s:.)')} & ~({_ANY_TEXT} {quoted(closer.strip())} {_ANY_TEXT})"
        # The lexer never backs up, so the closer's own text must be in the terminal that could also match its start.
        pieces = self.rules.pieces(closer)
        inside = [pieces.pop(0)] if isinstance(pieces[0], str) else []
        return f"{self.rules.add(f'({text}) {self.rules.joined(inside)}', 'TEXT')} {self.rules.joined(pieces)}"

    def _text(self, schema: dict[str, Any], character: str) -> str:
        self._check(schema)
        text = f"/(?:{character}){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/"
        if not isinstance(pattern := schema.get("pattern"), str):
            return text
        lead, trail = "(?s:.*)" * (not pattern.startswith("^")), "(?s:.*)" * (not pattern.endswith("$"))
        inner = re.sub(r"\\.|/|\n", _for_lark, pattern.removeprefix("^").removesuffix("$"))
        return f"{text} & /{lead}(?:{inner}){trail}/"

    def _other(self, schema: dict[str, Any]) -> str:
        """A value that is not a string."""
        kind, spelt = schema["type"], dict(zip(JSON_CONSTANTS, self.syntax.constants, strict=True))
        if kind in ("boolean", "null"):
            values = [schema["const"]] if "const" in schema else [True, False] if kind == "boolean" else [None]
            return self._either([quoted(spelt[json.dumps(value)]) for value in values])
        if not isinstance(self.syntax, BareKeys) or kind not in ("array", "object"):
            return self._json(schema)
        if "const" in schema:
            return self._bare_constant(schema["const"])
        return self._bare_object(schema) if kind == "object" else self._bare_array(schema)

    def _bare_object(self, schema: dict[str, Any]) -> str:
        members = self._members(schema, ",", lambda key, value: f'{key} ":" {self._value(value)}')
        return f'"{{" {members} "}}"'

    def _bare_array(self, schema: dict[str, Any]) -> str:
        self._check(schema)
        item, least, most = self._value(schema.get("items", {})), schema.get("minItems", 0), schema.get("maxItems")
        if not isinstance(least, int) or not isinstance(most, int | None):
            raise InputError(f"in the schema of {self.tool}, minItems and maxItems must be whole numbers")
        more = f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}' * (most != 1)
        return '"[]"' if most == 0 else f'"[" ({item} {more}){"?" * (not least)} "]"'

    def _bare_constant(self, value: list[Any] | dict[str, Any]) -> str:
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(self._value({"const": item}) for item in value) + ' "]"'
        return self._bare_object({"properties": {key: {"const": x} for key, x in value.items()}, "required": [*value]})

    def _json(self, schema: dict[str, Any]) -> str:
        if '"$ref"' in json.dumps(schema):
            schema = _with_definitions(schema, self.root.body)
        return self.rules.json(Schema(schema, self.root.strict))

    def _check(self, schema: dict[str, Any]) -> None:
        for keyword in _UNENFORCED if self.root.strict else ():
            if keyword in schema:
                raise InputError(
                    f"the strict schema of {self.tool} has {keyword}, which this model's syntax can't enforce"
                )


def _with_definitions(schema: Mapping[str, Any], root: Mapping[str, Any]) -> dict[str, Any]:
    """A part of `root` that stands alone: whatever its references lead to comes along, and nothing else."""
    names, targets = dict[str, str](), [schema]

    def moved(part: Any) -> Any:
        if not isinstance(part, dict):
            return list(map(moved, part)) if isinstance(part, list) else part
        own = {key: moved(value) for key, value in part.items() if key not in ("$id", "$schema", "$defs")}
        reference = part.get("$ref")
        if (
            isinstance(reference, str)
            and reference.startswith("#")
            and (target := referred(reference, root)) is not None
        ):
            if reference not in names:
                names[reference] = f"d{len(names)}"
                targets.append(target)
            own["$ref"] = f"#/$defs/{names[reference]}"
        return own

    first, *definitions = (moved({key: x for key, x in part.items() if key != "definitions"}) for part in targets)
    return first | {"$defs": dict(zip(names.values(), definitions, strict=True))}


def _for_lark(found: re.Match[str]) -> str:
    return {"/": r"\/", "\n": r"\n"}.get(found[0], found[0])
