"""Writes labelled rows as CSV, TSV, JSON Lines or Parquet, without holding them in memory."""

import csv
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from sapwood.core.errors import InputError
from sapwood.core.values import as_text_or_json, plain
from sapwood.system.extras import import_extra, require_extra

log = logging.getLogger(__name__)

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")
_FORMULA = re.compile(r"[=@\t\r]|[-+](?!((\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?)?\Z)", re.ASCII)
"""How a cell starts that a spreadsheet would run. A number with a sign is no formula, and nor is a sign alone."""
_GROUP_ROWS = 4096
_GROUP_BYTES = 32_000_000
Record = Mapping[str, Any]


@dataclass(frozen=True)
class Table:
    records: Callable[[], Iterator[Record]]
    """It may be called more than once."""
    columns: Sequence[str]
    added: Mapping[str, type]
    """The last of the columns, which the model fills, each with its type."""
    parquet: Path | None
    """The one Parquet file that the other columns are from, if they are."""


def require_format(out: Path) -> None:
    if out.suffix.lower() not in SUFFIXES:
        raise InputError(f"--out must end in one of {', '.join(SUFFIXES)}, and {out.name} doesn't")
    if out.suffix.lower() == ".parquet":
        require_extra("pyarrow", "data")


def require_fit(out: Path, place: str, row: Record) -> None:
    """Only Parquet holds bytes."""
    for name, value in row.items() if out.suffix.lower() != ".parquet" else ():
        try:
            plain(value)
        except InputError:
            raise InputError(f"{place}: {name} holds bytes, which {out.name} can't. Write a .parquet file.") from None


def write(table: Table, path: Path, suffix: str) -> None:
    if suffix == ".parquet":
        return _write_parquet(table, path)
    # Half of a character, which JSON may hold, is written as JSON writes it.
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        if suffix in (".csv", ".tsv"):
            return csv.writer(file, delimiter="," if suffix == ".csv" else "\t").writerows(_lines(table))
        return file.writelines(json.dumps(plain(record), ensure_ascii=False) + "\n" for record in table.records())


def _lines(table: Table) -> Iterator[list[str]]:
    """Text that a spreadsheet would run gets a leading quote."""
    quoted = 0

    def cell(value: Any) -> str:
        nonlocal quoted
        is_formula = bool(_FORMULA.match(text := as_text_or_json(value)))
        quoted += is_formula
        return "'" * is_formula + text

    yield list(map(cell, table.columns))
    for record in table.records():
        yield [cell(record.get(name)) for name in table.columns]
    if quoted:
        log.warning(
            "%d cells got a leading ', since a spreadsheet would run them as formulas. A .jsonl or .parquet file "
            "keeps text exactly.",
            quoted,
        )


def _write_parquet(table: Table, path: Path) -> None:
    arrow, parquet = import_extra("pyarrow", "data"), import_extra("pyarrow.parquet", "data")
    added = [arrow.field(name, "float64" if kind is float else "string") for name, kind in table.added.items()]
    if table.parquet:  # its columns are copied, which keeps their types, and values such as NaN, exactly
        file, records = parquet.ParquetFile(table.parquet, buffer_size=2**20, pre_buffer=False), table.records()
        schema = arrow.schema([*file.schema_arrow, *added], file.schema_arrow.metadata)
        size = sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups))
        count = max(1, min(_GROUP_ROWS, _GROUP_BYTES * file.metadata.num_rows // max(size, 1)))
        with parquet.ParquetWriter(path, schema) as writer:
            for batch in file.iter_batches(count, use_threads=False):
                labels = [{name: x[name] for name in table.added} for x in islice(records, len(batch))]
                own = arrow.RecordBatch.from_pylist(labels, arrow.schema(added))
                writer.write_batch(arrow.record_batch([*batch.columns, *own.columns], schema))
        return
    kinds = _column_types(table, arrow) | {field.name: field.type for field in added}
    schema = arrow.schema([(name, kinds.get(name, arrow.string())) for name in table.columns])
    with parquet.ParquetWriter(path, schema) as writer:
        for group in _groups(table.records()):
            columns = {name: [record.get(name) for record in group] for name in table.columns}
            texts = {name: list(map(_stored_text, x)) for name, x in columns.items() if name not in kinds}
            writer.write_table(arrow.table(columns | texts, schema))


def _column_types(table: Table, arrow: Any) -> dict[str, Any]:
    """The type of each column that has one which holds all its values exactly. The others are written as text."""
    kinds = {name: arrow.null() for name in table.columns if name not in table.added}

    def widened(kind: Any, values: list[Any]) -> Any:
        schemas = [arrow.schema({"x": each}) for each in (kind, arrow.array(values).type)]
        return arrow.unify_schemas(schemas, promote_options="permissive").field(0).type

    def checked(kind: Any, values: list[Any]) -> Any:
        is_exact = "struct<>" not in str(kind) and arrow.array(values, kind).to_pylist() == values
        return kind if is_exact else None

    for step in widened, checked:
        for group in _groups(table.records()):
            for name in list(kinds):
                try:
                    kinds[name] = step(kinds[name], [record.get(name) for record in group])
                except (arrow.ArrowException, OverflowError, UnicodeError):
                    kinds[name] = None
                if kinds[name] is None:
                    log.warning("The column %s is written as text, since no Parquet type holds all its values.", name)
                    del kinds[name]
    return kinds


def _stored_text(value: Any) -> str | None:
    return None if value is None else as_text_or_json(value).encode(errors="backslashreplace").decode()


def _groups(records: Iterable[Record]) -> Iterator[list[Record]]:
    group, size = list[Record](), 0
    for record in records:
        group.append(record)
        size += len(repr(record))
        if len(group) == _GROUP_ROWS or size > _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group
