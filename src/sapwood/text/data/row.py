"""A row of the user's data, and templates that are filled from one."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from string import Formatter
from typing import TYPE_CHECKING, Any

from sapwood.core.errors import InputError, suggest
from sapwood.core.limits import MAX_ROW_SIZE, check_size
from sapwood.core.records import Message
from sapwood.core.values import as_text
from sapwood.text.data.version import is_version_1

if TYPE_CHECKING:
    from sapwood.rewards.rollout import Rollout

Columns = Sequence[Sequence[str]]
"""The columns that must be there: one name out of each list."""
SMALL_ROW_SIZE = MAX_ROW_SIZE // 100
"""A row that is stored in less is under the limit, however many values it has."""


def column_key(name: object) -> str:
    """A column's name, normalised for case and spacing."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", str(name)).strip().casefold())


def missing_columns(names: Iterable[object], needed: Columns) -> Columns:
    keys = set(map(column_key, names))
    return [options for options in needed if keys.isdisjoint(map(column_key, options))]


def check_row(row: Mapping[str, Any], source: object, place: str) -> None:
    """This takes as long as reading the row, so a reader calls it only if the row may be too large or too deep."""
    check_size(row, MAX_ROW_SIZE, f"{source}, {place}: the row")


def refuse_repeated_columns(header: Sequence[str], where: str) -> None:
    counts = Counter(map(column_key, header))
    if name := next((name for name in header if name and counts[column_key(name)] > 1), None):
        raise InputError(f"{where}: the header has the column {name!r} twice")


@lru_cache(maxsize=1024)
def _matching_column(columns: tuple[str, ...], name: object) -> str | None:
    key = column_key(name)
    return next((column for column in columns if column_key(column) == key), None)


class Row(dict[str, Any]):
    """A dict that finds `Ticket ID` under `ticket_id` too, so retyping a header breaks no template or reward."""

    messages: Sequence[Message] = ()
    """The chat that the model replied to, for a reward that reads it."""
    rollout: "Rollout | None" = None
    cells: Mapping[str, Any] | None = None
    """With `read_rows(keeps_cells=True)`: a table's cells, even those with no heading. A CSV's keep their padding."""

    def find(self, name: object) -> str | None:
        return str(name) if dict.__contains__(self, name) else _matching_column(tuple(self), name)

    def __missing__(self, name: str) -> Any:
        if (key := self.find(name)) is None:
            error = KeyError(name)
            error.add_note(f"The row has no such column. {suggest(str(name), self)}")
            raise error
        return self[key]

    def __contains__(self, name: object) -> bool:
        return self.find(name) is not None

    def get(self, name: str, default: Any = None, /) -> Any:
        key = name if dict.__contains__(self, name) else _matching_column(tuple(self), name)
        return default if key is None else self[key]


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
        self.only_field = self.fields[0] if len(parts) == 1 and self.fields and not parts[0][0] else None

    def value(self, row: Row) -> Any:
        """Fills in the template. A template that is a single field gives that value with its type, and not text."""
        return self._look_up(row, self.only_field) if self.only_field else self.text(row)

    def text(self, row: Row) -> str:
        text = ""
        for literal, name in self._parts:
            value = self._look_up(row, name) if name else ""
            try:
                text += literal + (value if type(value) is str else field_text(value))
            except InputError as error:
                raise InputError(f"{self._option} can't show {{{name}}}: {error}") from None
        return text

    def _look_up(self, row: Row, name: str) -> Any:
        try:
            return row[name]
        except KeyError:
            value: Any = row
        for part in name.split("."):
            scope = Row(value) if isinstance(value, Mapping) else Row()
            if part not in scope:
                raise InputError(f"{self._option} needs {{{name}}}, and there is no {part}. {suggest(part, scope)}")
            value = scope[part]
        return value


def column_text(value: Any) -> str:
    """`as_text`, for a column that is used whole."""
    return str(value) if is_version_1() else as_text(value)


def field_text(value: Any) -> str:
    """`as_text`, for a value that version 1 wrote as JSON if it was a list, an object or a boolean."""
    if is_version_1() and isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else column_text(value)
