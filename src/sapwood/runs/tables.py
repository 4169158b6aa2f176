"""CSV files that a spreadsheet can open safely."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from sapwood.system.files import write_atomically

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


def write_table(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """The file is written whole, because a later row may bring a new column."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    cells: list[Sequence[object]] = [columns, *([row.get(name) for name in columns] for row in rows)]
    for line in cells:
        csv.writer(text).writerow(map(_as_text, line))  # it quotes a cell's CR only if lines end with one
        text.seek(text.tell() - 2)
        text.write("\n")
        text.truncate()
    write_atomically(path, text.getvalue())


def _as_text(cell: object) -> object:
    """A name or a setting is the user's text, which must not be run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
