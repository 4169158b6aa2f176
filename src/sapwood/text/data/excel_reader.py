"""Reads one sheet of an Excel workbook: values with their types, and each formula's saved result."""

import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from decimal import Decimal
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import iterparse
from zipfile import ZipFile

from sapwood.core.errors import InputError, suggest
from sapwood.core.values import as_text
from sapwood.system.extras import import_extra
from sapwood.text.data.csv_reader import HEADER_SEARCH_ROWS, no_header, trimmed
from sapwood.text.data.row import Columns, Row, check_row, column_key, missing_columns, refuse_repeated_columns
from sapwood.text.data.sources import is_default_split
from sapwood.text.data.streams import require_within_limit

_MAX_SHEET_ROWS = 2**20
"""Excel's own limit. openpyxl makes up every blank row before a row's number, however large that is."""


def read_workbook(path: Path, needed: Columns, split: str, keeps_cells: bool = False) -> Iterator[tuple[str, Row]]:
    """Yields (location, row) from the one visible sheet that has the needed columns, or the one that `split` names."""
    library = import_extra("openpyxl.reader.excel", "data")
    try:
        with ZipFile(path) as archive:
            require_within_limit(path, sum(member.file_size for member in archive.infolist()))
        reader = library.ExcelReader(path, read_only=True, data_only=True, keep_links=False)
        with closing(reader.archive):
            with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which hold no data
                reader.read()
            parts = {sheet.name: part.target for sheet, part in reader.parser.find_sheets()}
            sheets = [
                _Sheet(path, sheet, reader.archive.open(parts[sheet.title]), needed)
                for sheet in _named(reader.wb.worksheets, path, split)
            ]
            yield from _chosen(sheets, path, needed).rows(keeps_cells)
    except InputError:
        raise
    except Exception as error:  # the archive, its XML and openpyxl each raise their own exception types
        raise InputError(f"can't read {path} as an Excel workbook: {getattr(error, 'strerror', error)}") from None


def _named(sheets: list[Any], path: Path, split: str) -> list[Any]:
    named = [sheet for sheet in sheets if column_key(sheet.title) == column_key(split)]
    if not named and not is_default_split(split):
        raise InputError(f"env.split: {path} has no sheet {split}. {suggest(split, (x.title for x in sheets))}")
    return named or [sheet for sheet in sheets if sheet.sheet_state == "visible"]


def _chosen(sheets: list["_Sheet"], path: Path, needed: Columns) -> "_Sheet":
    usable = [sheet for sheet in sheets if not missing_columns(sheet.header, needed)]
    if len(usable) > 1:
        titles = ", ".join(sheet.title for sheet in usable)
        raise InputError(f"{path} has the needed columns on several sheets ({titles}). Name one in env.split.")
    if not usable:
        nearest = min(sheets, key=lambda sheet: len(missing_columns(sheet.header, needed)))
        raise no_header(str(path), nearest.place(nearest.header_row), list(filter(None, nearest.header)), needed)
    return usable[0]


class _Sheet:
    def __init__(self, path: Path, sheet: Any, xml: IO[bytes], needed: Columns) -> None:
        self._path, self._sheet, self.title = path, sheet, sheet.title
        self._needed = {column_key(name) for name in chain(*needed)}
        self._merged: dict[tuple[int, int], tuple[int, int]] = {}
        """From the first row and column of each merged range to its last."""
        self._uncomputed: set[str] = set()
        self._scan(xml)
        start = [
            (n, [as_text(x).strip() for x in values]) for n, _, values in islice(self._lines(), HEADER_SEARCH_ROWS)
        ]
        first = min(range(len(start)), key=lambda i: len(missing_columns(start[i][1], needed)), default=0)
        # Under a title or a merged heading that names the needed columns, the header is the fuller row that follows.
        self.header_row, self.header = min(
            start[first : first + 2],
            key=lambda line: (len(missing_columns(line[1], needed)), -sum(map(bool, line[1]))),
            default=(1, list[str]()),
        )

    def _scan(self, xml: IO[bytes]) -> None:
        """Finds what openpyxl's streaming mode reads as empty cells: merged ranges, and formulas with no result."""
        bounds = import_extra("openpyxl.utils", "data").range_boundaries
        for _, element in iterparse(xml):
            if element.tag.endswith("}mergeCell"):
                left, top, right, bottom = bounds(element.get("ref"))
                self._merged[top, left - 1] = bottom, right - 1
            elif element.tag.endswith("}row"):
                for cell in element.iterfind("{*}c[{*}f]"):
                    if not cell.findtext("{*}v") and cell.get("t") != "str":
                        self._uncomputed.add(cell.get("r", ""))
                element.clear()

    def _is_uncomputed(self, cell: Any) -> bool:
        return bool(self._uncomputed) and getattr(cell, "coordinate", None) in self._uncomputed

    def place(self, number: int) -> str:
        return f"sheet {self.title}, row {number}"

    def _lines(self) -> Iterator[tuple[int, Any, list[Any]]]:
        """Yields (number, cells, values) for rows that aren't blank. A cell merged down is in each of its rows."""
        self._sheet.reset_dimensions()  # some programs record them wrongly
        spanning: dict[int, tuple[int, Any]] = {}
        for number, cells in enumerate(self._sheet.iter_rows(), start=1):
            if number > _MAX_SHEET_ROWS:
                raise InputError(f"{self._path}, sheet {self.title} is over the limit of {_MAX_SHEET_ROWS:,} rows")
            values = list(map(_value, cells))
            if all(x in (None, "") for x in values) and not any(map(self._is_uncomputed, cells)):
                continue
            for column, value in enumerate(values if self._merged else ()):
                if (number, column) in self._merged:
                    spanning[column] = self._merged[number, column][0], value
            for column, (bottom, value) in spanning.items():
                if number <= bottom:
                    values += [None] * (column + 1 - len(values))
                    values[column] = value
            yield number, cells, values

    def rows(self, keeps_cells: bool) -> Iterator[tuple[str, Row]]:
        header = self.header
        refuse_repeated_columns(header, f"{self._path}, {self.place(self.header_row)}")
        keys = [column_key(name) for name in header if name]
        skips_headers = len(keys) > 1 or not keeps_cells  # as in a CSV
        under_merged = {
            column: header[left]
            for (top, left), (bottom, right) in self._merged.items()
            if top <= self.header_row <= bottom and left < len(header)
            for column in range(left + 1, right + 1)
        }
        for number, cells, values in self._lines():
            row = Row((name, value) for name, value in zip_longest(header, values) if name)
            if number <= self.header_row or (skips_headers and list(map(column_key, row.values())) == keys):
                continue
            where = f"{self._path}, {self.place(number)}"
            for column, (name, cell) in enumerate(zip_longest(header, cells)):
                if column in under_merged and cell and cell.value is not None:
                    raise InputError(f"{where}: the heading {under_merged[column]!r} is merged over several columns")
                if name and self._is_uncomputed(cell):
                    raise InputError(
                        f"{where}: the formula in {cell.coordinate} has no saved result. Open the workbook in a "
                        "spreadsheet and save it."
                    )
                if cell and cell.data_type == "e" and column_key(name) in self._needed:
                    raise InputError(f"{where}: {name} is the error {cell.value}")
            check_row(row, self._path, self.place(number))
            if keeps_cells:
                columns = enumerate(zip_longest(header, values))
                row.cells = {name or f"Unnamed: {i}": x for i, (name, x) in columns if name or x not in (None, "")}
            yield self.place(number), row


def _value(cell: Any) -> Any:
    """A number keeps the 15 digits that Excel shows. It is text if its format adds leading zeros or a percent sign."""
    value = None if cell.data_type == "e" else cell.value
    if isinstance(value, str):
        return trimmed(re.sub(r"(_x000D_|\r)\n?", "\n", value))
    if type(value) not in (int, float):
        return value
    if percent := re.fullmatch(r"[#,0]+(?:\.(0+))?%", cell.number_format):
        return f"{value:.{len(percent[1] or '')}%}"
    if isinstance(value, float):
        value = float(f"{value:.15g}")
        value = int(Decimal(repr(value))) if value.is_integer() else value
    is_padded = isinstance(value, int) and re.fullmatch("00+", cell.number_format)
    return f"{value:0{len(cell.number_format)}}" if is_padded else value
