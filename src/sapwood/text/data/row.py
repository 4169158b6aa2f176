"""A row of the user's data, and templates that are filled from one."""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from string import Formatter
from typing import Any

from sapwood.core.errors import InputError, suggest
from sapwood.core.records import Message


def column_key(name: object) -> str:
    """A column's name, normalised for case and spacing."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", str(name)).strip().casefold())


class Row(dict[str, Any]):
    """A dict that finds `Ticket ID` under `ticket_id` too, so retyping a header breaks no template or reward."""

    messages: Sequence[Message] = ()
    """The chat that the model replied to, for a reward that reads it."""

    def find(self, name: object) -> str | None:
        if super().__contains__(name):
            return str(name)
        return next((key for key in self if column_key(key) == column_key(name)), None)

    def __missing__(self, name: str) -> Any:
        if (key := self.find(name)) is None:
            error = KeyError(name)
            error.add_note(f"The row has no such column. {suggest(str(name), self)}")
            raise error
        return self[key]

    def __contains__(self, name: object) -> bool:
        return self.find(name) is not None

    def get(self, name: str, default: Any = None, /) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 (this is get)


class Template:
    """Text with `{column}` or `{column.nested}` fields. A row's values are never read as templates themselves."""

    def __init__(self, text: str, option: str) -> None:
        self._option = option
        advice = "A field is written {column}, and a plain brace is doubled."
        try:
            parts = list(Formatter().parse(text))
        except ValueError as error:
            raise InputError(f"{option}: {error}. {advice}") from None
        for _, name, format_spec, conversion in parts:
            if name == "" or format_spec or conversion:
                raise InputError(f"{option}: can't read the field that starts {{{name}. {advice}")
        self._parts = [(literal, name) for literal, name, _, _ in parts]
        self.fields = [name for _, name in self._parts if name is not None]

    def value(self, row: Row) -> Any:
        """Fills in the template. A template that is a single field gives that value with its type, and not text."""
        if len(self._parts) == 1 and self.fields and not self._parts[0][0]:
            return self._look_up(row, self.fields[0])
        return self.text(row)

    def text(self, row: Row) -> str:
        return "".join(literal + (_show(self._look_up(row, name)) if name else "") for literal, name in self._parts)

    def _look_up(self, row: Row, name: str) -> Any:
        value: Any = row
        for part in [name] if name in row else name.split("."):
            scope = Row(value) if isinstance(value, Mapping) else Row()
            if part not in scope:
                raise InputError(f"{self._option} needs {{{name}}}, and there is no {part}. {suggest(part, scope)}")
            value = scope[part]
        return value


def _show(value: Any) -> str:
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)
