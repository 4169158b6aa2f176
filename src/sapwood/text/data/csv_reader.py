"""Reads CSV and TSV as spreadsheets and people save them. Every cell stays text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from sapwood.core.errors import InputError, suggest
from sapwood.text.data.row import Row, column_key

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 50

Columns = Sequence[Sequence[str]]
"""The columns that must be there: one name out of each list."""


def read_table(text: str, source: str, needed: Columns) -> Iterator[tuple[str, Row]]:
    """Yields (location, row). The header is the first line with the needed columns."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    delimiter, header_line = _find_header(text, source, needed)
    records = _records(text, delimiter, source, header_line)
    header = [name.strip() for name in next(records)[1]]
    keys = [column_key(name) for name in header]
    counts = Counter(keys)
    for name, key in zip(header, keys, strict=True):
        if key and counts[key] > 1:
            raise InputError(f"{source}, line {header_line}: the header has the column {name!r} twice")
    width = max(i for i, name in enumerate(header) if name) + 1

    for line, cells in records:
        if [column_key(cell) for cell in cells] == keys:  # the header again, as where two files were joined
            continue
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            advice = (
                "Fill in the missing cells, or remove the line if it isn't data."
                if len(cells) < width
                else f"Put quotes around any cell that contains {delimiter!r}."
            )
            raise InputError(f"{source}, line {line}: {len(cells)} cells under a header of {width}. {advice}")
        yield f"line {line}", Row((name, _trim(cell)) for name, cell in zip(header, cells, strict=False) if name)


def _trim(cell: str) -> str:
    """Strips a one-line cell, whose padding a spreadsheet hides. In a multi-line cell it may be indentation."""
    return cell if "\n" in cell else cell.strip()


def _records(text: str, delimiter: str, source: str, first_line: int = 1) -> Iterator[tuple[int, list[str]]]:
    """Yields (first line number, cells) for each record that isn't blank."""
    lines = islice(io.StringIO(text), first_line - 1, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{source}, line {line}: a quote is not closed, or is followed by more text ({error}). "
            'Inside a quoted cell, write a quote as "".'
        ) from None


def _find_header(text: str, source: str, needed: Columns) -> tuple[str, int]:
    """Returns the delimiter and the header's line number."""
    candidates = [found for delimiter in _DELIMITERS for found in _first_records(text, delimiter)]

    def missing(names: list[str]) -> list[Sequence[str]]:
        keys = set(map(column_key, names))
        return [options for options in needed if keys.isdisjoint(map(column_key, options))]

    matches = sorted((c for c in candidates if not missing(c.names)), key=lambda c: (c.line, -len(c.names)))
    if not matches:
        nearest = min(
            candidates, key=lambda c: (len(missing(c.names)), -len(c.names)), default=_Candidate(",", 0, 1, [])
        )
        absent = missing(nearest.names)[0]
        raise InputError(
            f"{source} has no column {' or '.join(absent)} in its header (line {nearest.line}?). "
            f"{suggest(absent[0], nearest.names)} The templates env.prompt and env.answer say which columns are used."
        )
    first = matches[0]
    # A title may itself name the needed column. The header is then the wider match straight after it.
    header = max((c for c in matches if c.number <= first.number + 1), key=lambda c: len(c.names))
    return header.delimiter, header.line


class _Candidate(NamedTuple):
    delimiter: str
    number: int
    """The index among the records that aren't blank."""
    line: int
    names: list[str]


def _first_records(text: str, delimiter: str) -> Iterator[_Candidate]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    number, line = 0, 1
    for cells in islice(reader, _HEADER_SEARCH_ROWS):
        if names := [cell.strip() for cell in cells if re.search(r"\w", cell)]:
            yield _Candidate(delimiter, number, line, names)
            number += 1
        line = reader.line_num + 1
