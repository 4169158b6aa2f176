"""Reads Parquet files and hub data sets, whose columns have Arrow's types."""

from collections.abc import Iterable, Iterator
from itertools import repeat
from pathlib import Path
from typing import Any

from sapwood.core.errors import InputError
from sapwood.core.limits import MAX_DEPTH
from sapwood.system.arrow_values import Converters, converted, field_converters, with_undecoded_images
from sapwood.system.extras import import_extra
from sapwood.text.data.row import SMALL_ROW_SIZE, Row, check_row
from sapwood.text.data.sources import HUB_PREFIX
from sapwood.text.data.streams import require_within_limit
from sapwood.text.data.version import is_version_1

_BATCH_ROWS = 256


def read_parquet(path: Path) -> Iterator[tuple[str, Row]]:
    try:
        require_within_limit(path, path.stat().st_size)
        yield from _rows(_parquet_batches(path), str(path))
    except InputError:
        raise
    except (OSError, ValueError, OverflowError, NotImplementedError) as error:
        raise InputError(f"can't read {path} as Parquet: {error if path.exists() else 'no such file'}") from None


def _parquet_batches(path: Path) -> Iterator[Any]:
    if is_version_1():  # it gave every file of a folder the first one's columns
        batches = import_extra("pyarrow.dataset", "data").dataset(path, partitioning="hive").to_batches(batch_size=256)
    else:
        file = import_extra("pyarrow.parquet", "data").ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        if len(set(names := file.schema_arrow.names)) < len(names):
            raise InputError(f"{path} has the column {max(names, key=names.count)!r} twice")
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        require_within_limit(path, sum(group.total_byte_size for group in groups))
        batches = file.iter_batches(_BATCH_ROWS, use_threads=False)
    unpacked = 0
    for batch in batches:
        size = sum(map(_unpacked_bytes, batch.columns))  # the metadata counts a repeated value once
        require_within_limit(path, unpacked := unpacked + size)
        yield batch


def _unpacked_bytes(column: Any) -> int:
    """A categorical column's own size is that of all its categories, whichever of them its rows have."""
    if not hasattr(column, "dictionary") or is_version_1():
        return column.nbytes
    lengths = import_extra("pyarrow.compute", "data").binary_length(column.dictionary)  # Parquet's are text or bytes
    return lengths.take(column.indices).sum().as_py() or 0


def read_hub(source: str, split: str) -> Iterator[tuple[str, Row]]:
    """`hf://owner/name`, with `/subset` after it if the data set has several."""
    datasets = import_extra("datasets", "data")
    parts = source.removeprefix(HUB_PREFIX).split("/", 2)
    try:
        rows = datasets.load_dataset("/".join(parts[:2]), *parts[2:], split=split)
    except Exception as error:  # the network, the hub and each format raise their own exception types
        raise InputError(f"can't load {source}: {error}") from error
    rows = with_undecoded_images(rows)
    converters = _field_converters(rows.data.schema)
    for number, record in enumerate(rows, start=1):
        check_row(record, source, f"row {number}")
        yield f"row {number}", Row(converted(record, converters))


def _rows(batches: Iterable[Any], source: str) -> Iterator[tuple[str, Row]]:
    number = 0
    for batch in batches:
        if not number:
            names, converters = batch.schema.names, _field_converters(batch.schema)
            is_shallow = all(str(field.type).count("<") < MAX_DEPTH // 2 for field in batch.schema)
        columns = [column.to_pylist() for column in batch.columns]
        columns = [
            map(converters[name], x) if name in converters else x for name, x in zip(names, columns, strict=True)
        ]
        is_small = is_shallow and batch.nbytes < SMALL_ROW_SIZE
        for row in map(Row, map(zip, repeat(names), zip(*columns, strict=True))):
            place = f"row {(number := number + 1)}"
            if not is_small:
                check_row(row, source, place)
            yield place, row


def _field_converters(fields: Iterable[Any]) -> Converters:
    return {} if is_version_1() else field_converters(fields)
