"""Reads Parquet files and hub data sets, whose columns have Arrow's types."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from sapwood.core.errors import InputError
from sapwood.system.extras import import_extra
from sapwood.text.data.row import Row
from sapwood.text.data.sources import HUB_PREFIX
from sapwood.text.data.streams import require_within_limit
from sapwood.text.data.version import is_version_1

_BATCH_ROWS = 256


def read_parquet(path: Path) -> Iterator[tuple[str, Row]]:
    try:
        require_within_limit(path, path.stat().st_size)
        yield from _rows(_parquet_batches(path))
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
        batches = file.iter_batches(_BATCH_ROWS, use_threads=False)
    unpacked = 0
    for batch in batches:
        require_within_limit(path, unpacked := unpacked + batch.nbytes)  # the metadata counts a repeated value once
        yield batch


def read_hub(source: str, split: str) -> Iterator[tuple[str, Row]]:
    """`hf://owner/name`, with `/subset` after it if the data set has several."""
    datasets = import_extra("datasets", "data")
    parts = source.removeprefix(HUB_PREFIX).split("/", 2)
    try:
        rows = datasets.load_dataset("/".join(parts[:2]), *parts[2:], split=split)
    except Exception as error:  # the network, the hub and each format raise their own exception types
        raise InputError(f"can't load {source}: {error}") from error
    undecoded = datasets.Image(decode=False)  # a file's bytes take a fraction of the memory of its pixels
    for name, feature in rows.features.items():
        if isinstance(getattr(feature, "feature", feature), datasets.Image):
            rows = rows.cast_column(name, undecoded if isinstance(feature, datasets.Image) else [undecoded])
    return _numbered(rows, rows.data.schema)


def _rows(batches: Iterator[Any]) -> Iterator[tuple[str, Row]]:
    if (first := next(batches, None)) is not None:
        yield from _numbered(chain.from_iterable(map(_records, chain([first], batches))), first.schema)


def _records(batch: Any) -> Iterator[Any]:
    names = batch.schema.names
    return (zip(names, cells, strict=True) for cells in zip(*(x.to_pylist() for x in batch.columns), strict=True))


def _numbered(records: Iterable[Any], schema: Any) -> Iterator[tuple[str, Row]]:
    converters = {} if is_version_1() else _field_converters(schema)
    for number, record in enumerate(records, start=1):
        row = Row(record)
        for name, convert in converters.items():
            row[name] = convert(row[name])
        yield f"row {number}", row


def _field_converters(fields: Iterable[Any]) -> dict[str, Callable[[Any], Any]]:
    return {field.name: convert for field in fields if (convert := _converter(field.type))}


def _converter(kind: Any) -> Callable[[Any], Any] | None:
    """What makes a value of this type as JSON would give it, or None if it already is.

    A float32 gets only the digits that it has, NaN is a missing value, and a map is a dict.
    """
    types = import_extra("pyarrow.types", "data")
    kind = getattr(kind, "storage_type", kind)
    if types.is_floating(kind):
        narrow = np.dtype(f"float{kind.bit_width}").type
        return lambda x: None if x is None or math.isnan(x) else x if kind.bit_width == 64 else float(str(narrow(x)))
    if types.is_map(kind):
        item = _converter(kind.item_type) or (lambda x: x)
        return lambda pairs: None if pairs is None else {key: item(x) for key, x in pairs}
    if types.is_struct(kind) and (fields := _field_converters(kind)):
        return lambda x: x | {name: convert(x[name]) for name, convert in fields.items()} if isinstance(x, dict) else x
    if hasattr(kind, "value_type") and (inner := _converter(kind.value_type)):
        return inner if types.is_dictionary(kind) else lambda items: items and list(map(inner, items))
    return None
