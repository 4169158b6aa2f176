"""Makes Arrow's values, from a Parquet file or a `datasets.Dataset`, as JSON would give them."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from sapwood.system.extras import import_extra

Converters = dict[str, Callable[[Any], Any]]


def with_undecoded_images(dataset: Any) -> Any:
    """A `datasets.Dataset` that gives each image as its file's bytes, which take far less memory than its pixels."""
    datasets = import_extra("datasets", "data")
    undecoded = datasets.Image(decode=False)
    for name, feature in dataset.features.items():
        if isinstance(getattr(feature, "feature", feature), datasets.Image):
            dataset = dataset.cast_column(name, undecoded if isinstance(feature, datasets.Image) else [undecoded])
    return dataset


def converted(record: dict[str, Any], converters: Converters) -> dict[str, Any]:
    return record | {name: convert(record[name]) for name, convert in converters.items()}


def field_converters(fields: Iterable[Any]) -> Converters:
    return {field.name: convert for field in fields if (convert := _converter(field.type))}


def _converter(kind: Any) -> Callable[[Any], Any] | None:
    """What makes a value of this type as JSON would give it, or None if it already is.

    A float32 gets only the digits that it has, NaN is a missing value, and a map is a dict.
    """
    types = import_extra("pyarrow.types", "data")
    kind = getattr(kind, "storage_type", kind)
    if types.is_floating(kind):
        narrow = None if kind.bit_width == 64 else np.dtype(f"float{kind.bit_width}").type
        return lambda x: None if x is None or math.isnan(x) else float(str(narrow(x))) if narrow else x
    if types.is_map(kind):
        item = _converter(kind.item_type) or (lambda x: x)
        return lambda pairs: None if pairs is None else {key: item(x) for key, x in pairs}
    if types.is_struct(kind) and (fields := field_converters(kind)):
        return lambda x: converted(x, fields) if isinstance(x, dict) else x
    if hasattr(kind, "value_type") and (inner := _converter(kind.value_type)):
        return inner if types.is_dictionary(kind) else lambda items: items and list(map(inner, items))
    return None
