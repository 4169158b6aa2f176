"""`env.rows`: a list of dicts, a DataFrame or a `datasets.Dataset`. It becomes a file, which `env.path` then names.

`env.test_rows` becomes `env.test_path` in the same way.
"""

import logging
import os
import re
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

PATH_KEYS = {"rows": "path", "test_rows": "test_path"}
"""Each key of `env` that takes rows, and the one that then names their file."""
_BATCH_ROWS = 256


@dataclass(frozen=True, eq=False, repr=False)
class GivenRows:
    """Stands in `env.path` while a config is composed, so that nothing measures, copies or interpolates the rows."""

    rows: Any
    has_path_too: bool


def has_given_rows(env: Mapping[str, Any]) -> bool:
    return any(isinstance(env.get(key), GivenRows) for key in PATH_KEYS.values())


def with_rows_written(env: Mapping[str, Any], options: Collection[str], folder: Path) -> dict[str, Any]:
    """`env` with the paths of new files in `folder`. `options` are those that its environment takes."""
    env, given = dict(env), env.get("path")
    if isinstance(given, GivenRows) and _has_splits(given.rows) and env.get("test_split") and not env.get("test_path"):
        env["test_path"] = given
    if isinstance(env.get("test_path"), GivenRows):
        try:
            _write_rows(env, "test_", options, folder)
        except InputError as error:
            raise InputError(with_test_keys(str(error))) from None
    if isinstance(given, GivenRows):
        _write_rows(env, "", options, folder)
    return env


def with_test_keys(message: str) -> str:
    """A message that names the training data's keys, with the test data's in their place."""
    return re.sub(r"\benv\.(path|rows|split|encoding|image_folder)\b", r"env.test_\1", message)


def _write_rows(env: dict[str, Any], prefix: str, options: Collection[str], folder: Path) -> None:
    """Sets the keys of `env` that begin with `prefix`."""
    given, key, images = env[f"{prefix}path"], f"{prefix}path", f"{prefix}image_folder"
    if given.has_path_too:
        raise InputError("env.rows and env.path both give the rows. Keep one.")
    if key not in options:
        raise InputError(f"env.rows would be ignored, because {saved_reference(env['name'])} has no {key} option")
    if _has_splits(rows := given.rows):
        split = str(env.pop(f"{prefix}split", None) or ("test" if prefix else "train"))
        rows = _split_of(rows, split, is_only_use=not env.get("test_path"))
    records = _records(rows)
    if image := env.get("image"):
        records = (_with_image_files(row, str(image).strip("{}")) for row in records)
        if images in options and env.get(images) is None and env.get("image_folder") is None:
            env[images] = os.getcwd()
    env[key] = str(write_row_file(records, folder, _is_a(rows, "datasets", "Dataset")))


def with_rows_as_path(keys: Mapping[str, Any], prefix: str = "env.") -> Mapping[str, Any]:
    """A config's keys, or dotted overrides, with `GivenRows` in place of any rows. With no rows, `keys` itself."""
    if prefix and isinstance(env := keys.get("env"), Mapping) and (moved := with_rows_as_path(env, "")) is not env:
        keys = {**keys, "env": moved}
    for rows, path in ((prefix + rows, prefix + path) for rows, path in PATH_KEYS.items()):
        if keys.get(rows) is not None:
            given = GivenRows(keys[rows], keys.get(path) is not None)
            keys = {key: value for key, value in keys.items() if key != rows} | {path: given}
    return keys


def env_options(data: Mapping[str, Any]) -> Collection[str]:
    """The keys that a config's environment takes. Empty if it can't be found."""
    env = data.get("env")
    return types_of_keys(EnvChoice, env) if isinstance(env, Mapping) and "name" in env else ()


def refuse_rows(data: Mapping[str, Any], source_of: Callable[[str], str]) -> None:
    """For rows that are written in a file or a job, where they have been read as settings."""
    for rows, path in PATH_KEYS.items():
        if isinstance(env := data.get("env"), Mapping) and env.get(rows) is not None:
            options = env_options({"env": {"name": "dataset", **env}})
            if path in options and rows not in options:
                raise InputError(
                    f"{source_of(f'env.{rows}')}: only sapwood.train and load_config take env.{rows}, from Python. For "
                    f"a config file or a job, save the rows in a file, and name that in env.{path}."
                )


def _is_a(value: Any, package: str, name: str) -> bool:
    """It imports nothing: whoever made such a value has imported its package."""
    return isinstance(value, getattr(sys.modules.get(package), name, ()))


def _has_splits(rows: Any) -> bool:
    return _is_a(rows, "datasets", "DatasetDict") or _is_a(rows, "datasets", "IterableDatasetDict")


def _split_of(splits: Mapping[str, Any], split: str, is_only_use: bool) -> Any:
    if split not in splits:
        raise InputError(f"env.rows has no split {split}. Set env.split to one of {', '.join(map(str, splits))}.")
    if len(splits) > 1 and is_only_use:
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
