"""`env.rows`: a list of dicts, a DataFrame or a `datasets.Dataset`. It becomes a file, which `env.path` then names."""

import logging
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sapwood.config.choice import EnvChoice
from sapwood.config.python_objects import types_of_keys
from sapwood.config.row_file import write_row_file
from sapwood.core.errors import InputError
from sapwood.core.objects import saved_reference
from sapwood.system.arrow_values import converted, field_converters, with_undecoded_images

log = logging.getLogger(__name__)

_BATCH_ROWS = 256


@dataclass(frozen=True, eq=False, repr=False)
class GivenRows:
    """Stands in `env.path` while a config is composed, so that nothing measures, copies or interpolates the rows."""

    rows: Any
    has_path_too: bool

    def written(self, env: Mapping[str, Any], options: Collection[str], folder: Path) -> dict[str, Any]:
        """`env` with the path of a new file in `folder`. `options` are those that its environment takes."""
        env, rows = dict(env), self.rows
        if self.has_path_too:
            raise InputError("env.rows and env.path both give the rows. Keep one.")
        if "path" not in options:
            raise InputError(f"env.rows would be ignored, because {saved_reference(env['name'])} has no path option")
        if _is_a(rows, "datasets", "DatasetDict") or _is_a(rows, "datasets", "IterableDatasetDict"):
            rows = _split_of(rows, str(env.pop("split", "train")))
        records = _records(rows)
        if image := env.get("image"):
            records = (_with_image_files(row, str(image).strip("{}")) for row in records)
            if "image_folder" in options and env.get("image_folder") is None:
                env["image_folder"] = os.getcwd()
        return env | {"path": str(write_row_file(records, folder, _is_a(rows, "datasets", "Dataset")))}


def with_rows_as_path(keys: Mapping[str, Any], prefix: str = "env.") -> Mapping[str, Any]:
    """A config's keys, or dotted overrides, with `GivenRows` in place of `env.rows`. With no rows, `keys` itself."""
    if prefix and isinstance(env := keys.get("env"), Mapping) and env.get("rows") is not None:
        return {**keys, "env": with_rows_as_path(env, "")}
    if keys.get(rows := f"{prefix}rows") is None:
        return keys
    given = GivenRows(keys[rows], keys.get(path := f"{prefix}path") is not None)
    return {key: value for key, value in keys.items() if key != rows} | {path: given}


def env_options(data: Mapping[str, Any]) -> Collection[str]:
    """The keys that a config's environment takes. Empty if it can't be found."""
    env = data.get("env")
    return types_of_keys(EnvChoice, env) if isinstance(env, Mapping) and "name" in env else ()


def refuse_rows(data: Mapping[str, Any], source_of: Callable[[str], str]) -> None:
    """For rows that are written in a file or a job, where they have been read as settings."""
    if isinstance(env := data.get("env"), Mapping) and env.get("rows") is not None:
        options = env_options({"env": {"name": "dataset", **env}})
        if "path" in options and "rows" not in options:
            raise InputError(
                f"{source_of('env.rows')}: only sapwood.train and load_config take env.rows, from Python. For a config "
                "file or a job, save the rows in a file, and name that in env.path."
            )


def _is_a(value: Any, package: str, name: str) -> bool:
    """It imports nothing: whoever made such a value has imported its package."""
    return isinstance(value, getattr(sys.modules.get(package), name, ()))


def _split_of(splits: Mapping[str, Any], split: str) -> Any:
    if split not in splits:
        raise InputError(f"env.rows has no split {split}. Set env.split to one of {', '.join(map(str, splits))}.")
    if len(splits) > 1:
        log.warning("Only the %s split of env.rows is read. env.split chooses it.", split, extra={"label": "note"})
    return splits[split]


def _records(rows: Any) -> Iterable[Any]:
    if isinstance(rows, list | tuple):
        return rows
    if _is_a(rows, "pandas", "DataFrame"):
        return _frame_records(rows)
    if _is_a(rows, "datasets", "Dataset"):
        return _dataset_records(rows)
    advice = "Make it one of those."
    if _is_a(rows, "datasets", "IterableDataset"):
        advice = "A stream can't be split or shuffled ahead. Take its rows first: list(rows.take(10_000))."
    elif isinstance(rows, str | os.PathLike):
        advice = "A file goes in env.path."
    elif isinstance(rows, Mapping):
        advice = "For a dict of columns, give pandas.DataFrame(columns)."
    elif isinstance(rows, Iterator):
        advice = "Give list(rows)."
    elif method := next((name for name in ("to_dicts", "to_pylist", "to_frame") if hasattr(rows, name)), None):
        advice = f"Give rows.{method}()."
    kinds = "a list of dicts, a pandas DataFrame or a datasets.Dataset"
    raise InputError(f"env.rows takes {kinds}, and got {type(rows).__name__}. {advice}")


def _frame_records(frame: Any) -> Iterator[dict[str, Any]]:
    """An index is a column if it has a name."""
    if frame.columns.nlevels > 1:
        raise InputError("env.rows has several levels of column names. Give each column one name.")
    names = list(map(str, frame.columns))
    if len(set(names)) < len(names):
        raise InputError(f"env.rows has the column {max(names, key=names.count)!r} twice")
    columns = {name: frame.iloc[:, place].array for place, name in enumerate(names)}
    for level, name in enumerate(frame.index.names):
        index = frame.index.get_level_values(level).array
        if name is not None and not columns.setdefault(str(name), index).equals(index):
            raise InputError(f"env.rows has an index and a column that differ, and are both named {name!r}")
    for start in range(0, len(frame), _BATCH_ROWS):
        cells = [_cells(column[start : start + _BATCH_ROWS]) for column in columns.values()]
        yield from (dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True))


def _cells(column: Any) -> list[Any]:
    """Floats stay NumPy's, since as Python's a float32 would gain digits that it doesn't have."""
    return list(column.to_numpy(na_value=np.nan)) if column.dtype.kind == "f" else column.tolist()


def _dataset_records(dataset: Any) -> Iterator[dict[str, Any]]:
    if dataset.format["type"] == "custom":  # `with_transform`, whose columns need not be those that are stored
        yield from dataset
        return
    is_whole = dataset.format["output_all_columns"] or not dataset.format["columns"]
    shown = [name for name in dataset.column_names if is_whole or name in dataset.format["columns"]]
    dataset = with_undecoded_images(dataset.with_format(None).select_columns(shown))
    converters = field_converters(dataset.data.schema)
    for batch in dataset.iter(_BATCH_ROWS):
        for cells in zip(*batch.values(), strict=True):
            yield converted(dict(zip(batch, cells, strict=True)), converters)


def _with_image_files(row: Any, column: str) -> Any:
    if not isinstance(row, Mapping):
        return row
    return {name: _image(cell) if str(name).casefold() == column.casefold() else cell for name, cell in row.items()}


def _image(cell: Any) -> Any:
    """An array's pixels, or the file that a data set's `Image` feature points to, as the bytes of an image file."""
    from sapwood.core.images import Image, image_file  # not at the top: a config is checked without Pillow

    if isinstance(cell, list) or (isinstance(cell, np.ndarray) and cell.dtype == object):
        return list(map(_image, cell))
    if isinstance(cell, Mapping) and not cell.get("bytes") and os.path.isabs(cell.get("path") or ""):
        return image_file(Image(Path(cell["path"])))
    return image_file(Image(cell)) if isinstance(cell, np.ndarray) and cell.ndim > 1 else cell
