"""Reads JSON and JSON Lines, whatever the file's extension: a series of objects, an array of them, or one table."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from sapwood.core.errors import InputError
from sapwood.core.limits import MAX_DEPTH, too_deep
from sapwood.core.values import is_chat
from sapwood.text.data.row import (
    SMALL_ROW_SIZE,
    Columns,
    Row,
    check_row,
    column_key,
    missing_columns,
    refuse_repeated_columns,
)
from sapwood.text.data.sources import is_default_split
from sapwood.text.data.version import is_version_1

_NOT_SPACE = re.compile(r"[^\s\ufeff]")


def read_json(blocks: Iterable[str], source: str, needed: Columns, split: str) -> Iterator[tuple[str, Row]]:
    """Yields (location, row). `split` picks among several tables in one object."""
    values = _values(iter(blocks), source)
    start = list(islice(values, 2))
    whole = start[0][1] if len(start) == 1 else None
    if is_named := not is_default_split(split):
        whole = whole.get(split) if isinstance(whole, dict) else None
    try:
        table = _table(whole, needed, "train" if is_named else split)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    if is_named and table is None:
        raise InputError(f"env.split would be ignored, because {source} has no table named {split}")
    numbered = ((number, record, False) for number, record in enumerate(table or (), start=1))
    unit, records = ("line", chain(start, values)) if table is None else ("row", numbered)
    for number, record, is_small in records:
        place = f"{unit} {number}"
        if not isinstance(record, dict):
            raise InputError(f"{source}, {place}: a row must be an object with named fields, not {record!r:.60}")
        if not is_small:
            check_row(record, source, place)
        yield place, Row(record)


def _values(blocks: Iterator[str], source: str) -> Iterator[tuple[int, Any, bool]]:
    """Yields (line, top-level value, whether it is surely within a row's limits). JSON Lines is never held whole."""
    constant = float if is_version_1() else lambda name: None if name == "NaN" else float(name)
    decode = json.JSONDecoder(object_pairs_hook=_refuse_repeats, parse_constant=constant).raw_decode
    line = 1
    for text in blocks:
        start = position = 0
        while found := _NOT_SPACE.search(text, position):
            line += text.count("\n", start, start := found.start())
            try:
                value, position = decode(text, start)
            except json.JSONDecodeError as error:
                if error.pos == len(text) and (rest := "".join(blocks)):  # the value goes on in the next block
                    text, start, position = text[start:] + rest, 0, 0
                    continue
                broken = line + text.count("\n", start, error.pos)
                opening = f", in the value that starts on line {line}" if broken != line else ""
                raise InputError(f"{source}, line {broken}: this is not JSON: {error.msg}{opening}") from None
            except RecursionError:
                raise InputError(too_deep(f"{source}, line {line}: the value")) from None
            except ValueError as error:
                raise InputError(f"{source}, line {line}: {error}") from None
            brackets = text.count("{", start, position) + text.count("[", start, position)
            yield line, value, position - start < SMALL_ROW_SIZE and brackets < MAX_DEPTH
        line += text.count("\n", start)


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        raise ValueError(f"an object has the field {Counter(name for name, _ in pairs).most_common(1)[0][0]!r} twice")
    return record


def _table(value: Any, needed: Columns, preferred: str) -> Iterable[Any] | None:
    """The rows in a file's only value, or None if that value is itself the one row."""
    if not isinstance(value, dict) or not value:
        return value if isinstance(value, list) else None
    if is_version_1() or not needed:  # the other shapes are told apart by where the needed columns are
        (key, only), *others = value.items()
        return only if isinstance(only, list) and not others and not _is_one_chat(key, only) else None
    if isinstance(value.get("columns"), list) and _are_all(value.get("data"), list):
        return _split_orient(value["columns"], value["data"])

    outermost = [[*options, *(name.partition(".")[0] for name in options)] for options in needed]  # meta, of meta.level

    def has_columns(record: Any) -> bool:
        return isinstance(record, dict) and not missing_columns(record, outermost)

    arrays = {key: x for key, x in value.items() if _are_all(x, dict) and not _is_one_chat(key, x)}
    usable = [key for key, array in arrays.items() if has_columns(array[0])]
    is_indexed = all(map(has_columns, value.values()))
    if has_columns(value):
        if usable or is_indexed:
            raise InputError("the needed columns are both in the outer object and in those inside it. Keep only one.")
        lists = [key for key, x in value.items() if _is_column(x) and len(x) > 1]
        if not _is_columns(value) and not missing_columns(lists, outermost):
            other = next(key for key, x in value.items() if not _is_column(x))
            raise InputError(f"this may be one row or a table of columns. If it is a table, remove {other}.")
        return _from_columns(value)
    if is_indexed and not all(map(_is_columns, value.values())):
        return value.values()
    usable += [key for key, x in value.items() if has_columns(x) and _is_columns(x)]
    if not (names := usable or list(arrays)):
        return _from_columns(value)
    if len(names) > 1 and preferred not in names:
        raise InputError(f"there are several tables ({', '.join(names):.200}). Name one in env.split.")
    name = preferred if preferred in names else names[0]
    return arrays.get(name) or _from_columns(value[name])


def _are_all(values: Any, kind: type) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(value, kind) for value in values)


def _is_one_chat(key: str, value: list[Any]) -> bool:
    """Whether a field holds the turns of a single row's chat, and not the rows."""
    first = value[0] if value and isinstance(value[0], dict) else {}
    is_turn = "role" in first or "from" in first
    return column_key(key) == "messages" or (is_turn and column_key(key) in ("conversations", "prompt"))


def _split_orient(columns: list[Any], data: list[list[Any]]) -> Iterable[Any]:
    refuse_repeated_columns(names := list(map(str, columns)), "columns")
    for number, cells in enumerate(data, start=1):
        if len(cells) != len(names):
            raise InputError(f"row {number} has {len(cells)} values, and there are {len(names)} columns")
    return (dict(zip(names, cells, strict=True)) for cells in data)


def _is_column(value: Any) -> bool:
    return isinstance(value, list) and not is_chat(value)


def _is_columns(table: dict[str, Any]) -> bool:
    """Whether every field is an array, or every field is an object from a row's index to its value."""
    return all(map(_is_column, table.values())) or _are_all(list(table.values()), dict)


def _from_columns(table: dict[str, Any]) -> Iterable[Any] | None:
    if not _is_columns(table):
        return None
    indexes = {name: x.keys() if isinstance(x, dict) else range(len(x)) for name, x in table.items()}
    first, index = next(iter(indexes.items()))
    if uneven := [name for name in table if indexes[name] != index]:
        raise InputError(f"this looks like a table of columns, but {first} and {uneven[0]} differ in rows")
    return ({name: column[i] for name, column in table.items()} for i in index)
