"""Reads CSV and TSV as spreadsheets and people save them. Every cell stays text."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from sapwood.core.errors import InputError, suggest
from sapwood.core.limits import MAX_ROW_SIZE
from sapwood.text.data.row import (
    SMALL_ROW_SIZE,
    Columns,
    Row,
    check_row,
    column_key,
    missing_columns,
    refuse_repeated_columns,
)
from sapwood.text.data.streams import lines_of
from sapwood.text.data.version import is_version_1

COLUMN_ADVICE = "The templates env.prompt and env.answer say which columns are used."
HEADER_SEARCH_ROWS = 50
_DELIMITERS = ",;\t|"
_ESCAPED_QUOTE = re.compile(r'(?:^|\t)"(?:[^"\t]*"")+[^"\t]*"(?:\t|$)')


class _Header(NamedTuple):
    delimiter: str
    number: int
    """The index among the records that aren't blank."""
    line: int
    names: list[str]


def read_table(
    blocks: Iterable[str], source: str, needed: Columns, keeps_cells: bool = False
) -> Iterator[tuple[str, Row]]:
    """Yields (location, row). The header is the first line with the needed columns. `blocks` hold whole lines."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    rest = iter(blocks)
    start = list(islice(rest, 2))
    found = _find_header(start, source, needed)
    is_unquoted = found.delimiter == "\t" and not is_version_1() and _is_unquoted(blocks, source, found)
    records = _records(chain(start, rest), source, found, is_unquoted)
    header = [name.strip() for name in next(records)[2]]
    refuse_repeated_columns(header, f"{source}, line {found.line}")
    keys = [column_key(name) for name in header]
    width = max(i for i, name in enumerate(header) if name) + 1
    unnamed = [i for i, name in enumerate(header[:width]) if not name]
    headings = [f"Unnamed: {i}" if i in unnamed[1:] else name for i, name in enumerate(header[:width])]  # as in pandas
    longest_header = 2 * len("".join(header))
    skips_headers = width > 1 or not keeps_cells  # in a single column, a cell may simply say what its heading does

    for line, last_line, given in records:
        cells = list(map(str.strip if line == last_line else trimmed, given))
        size = len("".join(cells))
        may_be_header = skips_headers and size <= longest_header and column_key(cells[0]) == keys[0]
        if may_be_header and list(map(column_key, cells)) == keys:
            continue  # the header again, as where two files were joined
        if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
            advice = (
                "Fill in the missing cells, or remove the line if it isn't data."
                if len(cells) < width
                else f"Put quotes around any cell that contains {found.delimiter!r}."
            )
            raise InputError(f"{source}, line {line}: {len(cells)} cells under a header of {width}. {advice}")
        place, row = f"line {line}", Row(zip(header, cells))  # noqa: B905 (spare cells are blank)
        row.pop("", None)
        if keeps_cells:
            row.cells = dict(zip(headings, given[:width], strict=True))
        if size > SMALL_ROW_SIZE:
            check_row(row, source, place)
        yield place, row


def trimmed(cell: str) -> str:
    """Strips a one-line cell, whose padding a spreadsheet hides. In a multi-line cell it may be indentation."""
    return cell if "\n" in cell else cell.strip()


def _records(
    blocks: Iterable[str], source: str, header: _Header, is_unquoted: bool = False
) -> Iterator[tuple[int, int, list[str]]]:
    """Yields (first line, last line, cells) for each record from the header on that isn't blank."""
    lines = islice(lines_of(blocks), header.line - 1, None)
    quote = None if is_unquoted else '"'
    reader = csv.reader(lines, delimiter=header.delimiter, quotechar=quote, skipinitialspace=True, strict=True)
    line = header.line
    try:
        for cells in reader:
            following = header.line + reader.line_num
            if "".join(cells).strip():
                yield line, following - 1, cells
            line = following
    except csv.Error as error:
        raise InputError(
            f"{source}, line {line}: a quote is not closed, or is followed by more text ({error}). "
            'Inside a quoted cell, write a quote as "".'
        ) from None


def _is_unquoted(blocks: Iterable[str], source: str, header: _Header) -> bool:
    """Whether a TSV's quotes are only text. Spreadsheets quote cells as in CSV, and most other programs never do."""
    if not any('"' in block for block in blocks):
        return False
    lines = (line for line in islice(lines_of(blocks), header.line - 1, None) if line.strip())
    names = next(lines)
    tabs = names.count("\t")
    could_be_unquoted = not names.startswith('"') and all(
        line.count("\t") == tabs and not ('""' in line and _ESCAPED_QUOTE.search(line)) for line in lines
    )
    merged = None
    try:
        for line, last_line, cells in _records(blocks, source, header):
            if could_be_unquoted and len(cells) != tabs + 1:
                return True
            if line < last_line and not merged and _spans_whole_rows("\t".join(cells), tabs):
                merged = line, last_line
    except InputError:
        return could_be_unquoted  # if not, the error is raised again in its turn
    if merged:
        raise InputError(
            f"{source}, line {merged[0]}: a quote opens here and closes on line {merged[1]}, yet each of those lines "
            'is a whole row. If the quotes are text, put each such cell in quotes and write its own as "". If it is '
            "one cell, save the data as CSV or JSON Lines."
        )
    return False


def _spans_whole_rows(record: str, tabs: int) -> bool:
    """Whether the first and the last line of a record each have as many cells as the header."""
    return record.partition("\n")[0].count("\t") == record.rpartition("\n")[2].count("\t") == tabs


def _find_header(blocks: list[str], source: str, needed: Columns) -> _Header:
    is_tsv = ".tsv" in source.lower()[-8:] and not is_version_1()  # this decides only for a single column
    delimiters = sorted(_DELIMITERS, key=lambda delimiter: is_tsv and delimiter != "\t")
    candidates = [found for delimiter in delimiters for found in _first_records(blocks, delimiter)]
    matches = [c for c in candidates if not missing_columns(c.names, needed)]
    if not matches:
        nearest = min(
            candidates,
            key=lambda c: (len(missing_columns(c.names, needed)), -len(c.names)),
            default=_Header(",", 0, 1, []),
        )
        raise no_header(source, f"line {nearest.line}", nearest.names, needed)
    matches.sort(key=lambda c: (c.line, -len(c.names)))
    # A title may itself name the needed column. The header is then the wider match straight after it.
    return max((c for c in matches if c.number <= matches[0].number + 1), key=lambda c: len(c.names))


def no_header(source: str, place: str, nearest: list[str], needed: Columns) -> InputError:
    absent = missing_columns(nearest, needed)[0]
    return InputError(
        f"{source} has no column {' or '.join(absent)} in its header ({place}?). "
        f"{suggest(absent[0], nearest)} {COLUMN_ADVICE}"
    )


def _first_records(blocks: list[str], delimiter: str) -> Iterator[_Header]:
    reader = csv.reader(lines_of(blocks), delimiter=delimiter, skipinitialspace=True)
    number, line = 0, 1
    with suppress(csv.Error):  # a cell over the limit, which may be only because this is not the delimiter
        for cells in islice(reader, HEADER_SEARCH_ROWS):
            if names := [cell.strip() for cell in cells if re.search(r"\w", cell)]:
                yield _Header(delimiter, number, line, names)
                number += 1
            line = reader.line_num + 1
