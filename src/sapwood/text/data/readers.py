"""`read_rows`: the rows of any file, set of shards or hub data set. Every reader is reached through it.

A value is None, a bool, a number, text, a list or a dict, as in JSON. A format that has dates, times, decimals or bytes
gives those as Python's own types. `sapwood.core.values.as_text` writes any of them as text.
"""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from sapwood.config.row_file import is_row_file, read_row_file
from sapwood.core.errors import InputError
from sapwood.core.limits import MAX_DEPTH, MAX_ROW_SIZE
from sapwood.text.data.arrow_reader import read_hub, read_parquet
from sapwood.text.data.csv_reader import read_table
from sapwood.text.data.excel_reader import read_workbook
from sapwood.text.data.json_reader import read_json
from sapwood.text.data.row import SMALL_ROW_SIZE, Columns, Row, check_row, column_key, missing_columns
from sapwood.text.data.sources import (
    HUB_PREFIX,
    KINDS,
    folder_of,
    format_of,
    is_default_split,
    is_sharded,
    partition_columns,
    shards_of,
)
from sapwood.text.data.streams import TextFile
from sapwood.text.data.version import is_version_1

MAX_ROWS = 20_000_000
_NOT_TEXT = "env.encoding would be ignored, because env.path is not a text file"


def read_rows(
    source: str, needed: Columns, encoding: str, split: str, keeps_cells: bool = False
) -> Iterator[tuple[str, Row]]:
    """Yields (location, row), where the location is for error messages. Rows are read as they are asked for."""
    rows = _rows(source, needed, encoding, split, keeps_cells)
    yield from islice(rows, MAX_ROWS)
    if next(rows, None):
        raise InputError(f"{name_of(source)} is over the limit of {MAX_ROWS:,} rows")


def name_of(source: str) -> str:
    """What a message calls the rows."""
    return "env.rows" if is_row_file(source) else source


def is_columnar(source: str, place: str) -> bool:
    """Whether the row at `place` was stored by Arrow, which gives all the objects in a column the same keys."""
    if is_row_file(source):
        return source.endswith(".arrow.jsonl")
    return source.startswith(HUB_PREFIX) or source.lower().endswith(".parquet") or ".parquet, " in place.lower()


def _rows(source: str, needed: Columns, encoding: str, split: str, keeps_cells: bool) -> Iterator[tuple[str, Row]]:
    if source.startswith(HUB_PREFIX):
        if encoding != "utf-8":
            raise InputError(_NOT_TEXT)
        return read_hub(source, str(split))
    if is_row_file(source):
        return _given_rows(Path(source), encoding, split)
    is_one_table = is_version_1() and Path(source).is_dir() and format_of(Path(source)) == "parquet"
    if is_sharded(source) and not is_one_table:
        return _shard_rows(source, needed, encoding, split, keeps_cells)
    return _file_rows(Path(source), needed, encoding, split, keeps_cells)


def _given_rows(path: Path, encoding: str, split: str) -> Iterator[tuple[str, Row]]:
    if encoding != "utf-8":
        raise InputError("env.encoding would be ignored, because env.rows is not a text file")
    if not is_default_split(split):
        raise InputError("env.split would be ignored, because env.rows is not a DatasetDict")
    for number, (record, line) in enumerate(read_row_file(path), start=1):
        if len(line) >= SMALL_ROW_SIZE or line.count(b"{") + line.count(b"[") >= MAX_DEPTH:
            check_row(record, "env.rows", f"row {number}")
        yield f"row {number}", Row(record)


def _file_rows(path: Path, needed: Columns, encoding: str, split: str, keeps_cells: bool) -> Iterator[tuple[str, Row]]:
    kind = format_of(path)
    if kind is None:
        cause = f"the data must be {KINDS}" if path.exists() else "there is no such file or folder"
        raise InputError(f"can't read {path}: {cause}")
    if encoding != "utf-8" and kind in ("parquet", "excel"):
        raise InputError(_NOT_TEXT)
    if kind == "excel":
        return read_workbook(path, needed, split, keeps_cells)
    if kind == "json":
        return read_json(TextFile(path, encoding), str(path), needed, split)
    if not is_default_split(split):
        raise InputError("env.split would be ignored, because env.path is a file that has no splits")
    if kind == "parquet":
        return read_parquet(path)
    return read_table(TextFile(path, encoding, max_line=MAX_ROW_SIZE), str(path), needed, keeps_cells)


def _shard_rows(
    source: str, needed: Columns, encoding: str, split: str, keeps_cells: bool
) -> Iterator[tuple[str, Row]]:
    folder, first = folder_of(source), None
    for path in shards_of(source, split):
        name = path.relative_to(folder)
        partition = partition_columns(name)
        is_checked = format_of(path) == "json"  # where each row may have fields of its own
        for place, row in _file_rows(path, missing_columns(partition, needed), encoding, "train", keeps_cells):
            for column, value in partition.items():
                row.setdefault(column, value)
            if not is_checked:
                first, is_checked = first or (name, list(row)), True
                _require_same_columns(source, *first, name, list(row))
            yield f"{name}, {place}", row


def _require_same_columns(source: str, first: Path, columns: list[str], other: Path, others: list[str]) -> None:
    for has, names, lacks, present in ((first, columns, other, others), (other, others, first, columns)):
        if absent := [name for name in names if column_key(name) not in map(column_key, present)]:
            raise InputError(f"{source}: {has} has the column {absent[0]}, and {lacks} has only {', '.join(present)}")
