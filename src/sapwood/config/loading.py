"""Composes a config from a file, the files that it extends and `key=value` overrides, and then validates it."""

import re
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from operator import is_not
from pathlib import Path
from typing import Any, cast

from sapwood.config.base import Written
from sapwood.config.budget import MAX_CONFIG_SIZE, MAX_DIGITS, MAX_SAVED_SIZE, Budget
from sapwood.config.given_rows import (
    PATH_KEYS,
    env_options,
    has_given_rows,
    refuse_rows,
    with_rows_as_path,
    with_rows_written,
)
from sapwood.config.interpolation import FillError, interpolate
from sapwood.config.layer_reader import LayerReader
from sapwood.config.merging import Layer, Origin, merge
from sapwood.config.python_objects import refuse_objects, require_objects, with_references
from sapwood.config.schema import Config
from sapwood.config.syntax import read_config_file
from sapwood.config.synth import translate_synth
from sapwood.config.upgrade import values_before_keys
from sapwood.core.errors import InputError
from sapwood.core.limits import MAX_DEPTH

MAX_PATH = 500
"""The longest dotted path of a key. Every key below it repeats it, in messages and in lists of secrets."""
MAX_SECTIONS = 50_000
"""In one list. More than this fit only if they are nearly empty, and each then takes several errors to report."""
_TOO_LARGE = 10**MAX_DIGITS

Overrides = Mapping[str, Any] | Sequence[str | Mapping[str, Any]]
"""Each is `dotted.key=value`, or a dict of dotted keys and their values."""
Composed = tuple[dict[str, Any], Callable[[str], str]]
"""The keys as they will be validated, and a function that names the file that set one."""


def load_config(source: str | Path | Mapping[str, Any], overrides: Overrides = ()) -> Config:
    """`source` is a YAML or TOML file, or its content, which may hold rows, functions and an environment themselves."""
    data, source_of = _compose_with_rows(source, as_list(overrides), {}, MAX_CONFIG_SIZE)
    if data.get("output_dir") is None:
        data["output_dir"] = unused_run_folder("run" if isinstance(source, Mapping) else Path(source).stem)
    return _parse(data, source_of)


def load_continued_config(source: Path, overrides: Overrides, saved: Path) -> Config:
    """The config that continues a run. Keys that are newer than its `saved` config default to how it ran."""
    defaults = values_before_keys(read_config_file(saved))
    data, source_of = _compose_with_rows(source, as_list(overrides), defaults, MAX_SAVED_SIZE)
    require_objects(data, saved.parent)
    return _parse(data, source_of)


def as_list(overrides: Overrides) -> list[str | Mapping[str, Any]]:
    return [overrides] if isinstance(overrides, Mapping | str) else list(overrides)


def override_keys(overrides: Overrides) -> list[str]:
    return [str(key) for x in as_list(overrides) for key in ([x.partition("=")[0]] if isinstance(x, str) else x)]


def compose(source: str | Path | Mapping[str, Any], overrides: Overrides = ()) -> Composed:
    """For a config that can be sent to another process, and so holds no Python object."""
    data, source_of = _compose(source, as_list(overrides), {}, MAX_CONFIG_SIZE)
    refuse_objects(data)
    return data, source_of


def _compose_with_rows(
    source: str | Path | Mapping[str, Any],
    overrides: list[str | Mapping[str, Any]],
    defaults: Mapping[str, Any],
    max_size: int,
) -> Composed:
    first, *rest = moved = [with_rows_as_path(x) if isinstance(x, Mapping) else x for x in (source, *overrides)]
    if any(map(is_not, moved, (source, *overrides))):
        # `rows` may instead be an option of the user's own environment, which a `${env.rows}` then needs in place.
        try:
            composed = _compose(first, cast(Any, rest), {**defaults, "env": {"name": "dataset"}}, max_size)
        except InputError:
            with suppress(InputError):
                if PATH_KEYS.keys() & env_options((composed := _compose(source, overrides, defaults, max_size))[0]):
                    return composed
            raise
        if PATH_KEYS.keys().isdisjoint(env_options(composed[0])):
            return composed
    return _compose(source, overrides, defaults, max_size)


def _parse(data: dict[str, Any], source_of: Callable[[str], str]) -> Config:
    """Any rows go in a temporary file, which lasts as long as the config's `env`, whichever copy has that."""
    env = data.get("env")
    if not isinstance(env, dict) or not has_given_rows(env):
        return Config.parse(data, source_of)
    options = env_options(data)
    with ExitStack() as on_error:
        on_error.callback(shutil.rmtree, folder := tempfile.mkdtemp(prefix="sapwood-rows-"), ignore_errors=True)
        written = with_rows_written(env, options, Path(folder)) if options else env
        config = Config.parse(data | {"env": written}, source_of)
        weakref.finalize(config.env, on_error.pop_all().close)
    return config


def _compose(
    source: str | Path | Mapping[str, Any],
    overrides: Sequence[str | Mapping[str, Any]],
    defaults: Mapping[str, Any],
    max_size: int,
) -> Composed:
    path = None if isinstance(source, Mapping) else Path(source)
    budget = Budget(max_size)
    reader = LayerReader(Origin(str(path or "config"), path.parent if path else Path()), budget)
    reader.add_file(source if isinstance(source, Mapping) else Path(source))
    for override in overrides:
        if isinstance(override, str):
            reader.add_override(override)
        else:
            reader.add_keys(override)
    merged, origins = merge([Layer(defaults, reader.main), *reader.files, *reader.overrides])
    if len(reader.files) + len(reader.overrides) > 1:
        budget.check(merged, reader.main.name)

    def source_of(key: str) -> str:
        keys = tuple(key.split(".")[:MAX_DEPTH])
        return next((origins[keys[:n]] for n in range(len(keys), 0, -1) if keys[:n] in origins), reader.main).name

    try:
        data = interpolate(merged)
    except FillError as error:
        raise InputError(f"{source_of(error.key)}: {error.key:.{MAX_PATH}} {error}") from None
    budget.check(data, reader.main.name)
    data = Config.all_spelt_out(with_references(_anchored(data, origins, reader.main), Config))
    refuse_rows(data, source_of)
    return translate_synth(data, source_of), source_of


def unused_run_folder(name: str) -> Path:
    folder = first = Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
    number = 1
    while folder.exists():
        number += 1
        folder = first.with_name(f"{first.name}-{number}")
    return folder


def _anchored(
    value: Any, origins: Mapping[tuple[str, ...], Origin], origin: Origin, keys: tuple[str, ...] = (), length: int = 0
) -> Any:
    """A copy in which each string knows its folder. It refuses what could not be saved or shown."""
    origin = origins.get(keys, origin)
    problem = None
    if length > MAX_PATH:
        problem = f"is a key of over {MAX_PATH} characters"
    elif isinstance(value, dict):
        return {k: _anchored(x, origins, origin, (*keys, str(k)), length + len(str(k)) + 1) for k, x in value.items()}
    elif isinstance(value, list) and sum(isinstance(item, dict) for item in value) > MAX_SECTIONS:
        problem = f"has over {MAX_SECTIONS:,} sections of keys and values"
    elif isinstance(value, list):
        return [_anchored(x, origins, origin, (*keys, str(index)), length + 1) for index, x in enumerate(value)]
    elif isinstance(value, str):
        if value.isascii() or not re.search(r"[\ud800-\udfff]", value):
            return Written.at(value, origin.folder)
        problem = "is not valid Unicode"
    elif isinstance(value, int) and abs(value) >= _TOO_LARGE:
        problem = f"has over {MAX_DIGITS:,} digits"
    if problem:
        raise InputError(f"{origin.name}: {'.'.join(keys):.100} {problem}")
    return value


def map_text(value: Any, change: Callable[[str, str], str], path: str = "") -> Any:
    """A copy of nested data, with `change(dotted path, text)` in place of each string."""
    prefix = f"{path}." if path else ""
    if isinstance(value, dict):
        return {key: map_text(item, change, f"{prefix}{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_text(item, change, f"{prefix}{index}") for index, item in enumerate(value)]
    return change(path, value) if isinstance(value, str) else value
