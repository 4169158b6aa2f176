"""Composes a config from a file, the files that it extends and `key=value` overrides, and then validates it."""

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sapwood.config.base import Written
from sapwood.config.budget import MAX_CONFIG_SIZE, MAX_DIGITS, MAX_SAVED_SIZE, Budget
from sapwood.config.interpolation import FillError, interpolate
from sapwood.config.merging import COMMAND_LINE, OVERRIDES, Layer, Origin, merge
from sapwood.config.permissions import permit_files
from sapwood.config.schema import Config
from sapwood.config.syntax import read_config_file, read_value
from sapwood.config.synth import SynthTables, translate_synth
from sapwood.config.upgrade import values_before_keys
from sapwood.core.errors import InputError
from sapwood.core.limits import MAX_DEPTH, too_deep

MAX_PATH = 500
"""The longest dotted path of a key. Every key below it repeats it, in messages and in lists of secrets."""
MAX_SECTIONS = 50_000
"""In one list. More than this fit only if they are nearly empty, and each then takes several errors to report."""
_SUFFIXES = (".yaml", ".yml", ".toml")
_TOO_LARGE = 10**MAX_DIGITS


def load_config(source: str | Path | Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """`source` is a YAML or TOML file, or its content. Each override is `dotted.key=value`."""
    data, source_of = compose(source, overrides)
    if data.get("output_dir") is None:
        data["output_dir"] = unused_run_folder("run" if isinstance(source, Mapping) else Path(source).stem)
    return Config.parse(data, source_of)


def load_continued_config(source: Path, overrides: Sequence[str | Mapping[str, Any]], saved: Path) -> Config:
    """The config that continues a run. Keys that are newer than its `saved` config default to how it ran."""
    return Config.parse(*compose(source, overrides, values_before_keys(read_config_file(saved)), MAX_SAVED_SIZE))


def compose(
    source: str | Path | Mapping[str, Any],
    overrides: Sequence[str | Mapping[str, Any]] = (),
    defaults: Mapping[str, Any] | None = None,
    max_size: int = MAX_CONFIG_SIZE,
) -> tuple[dict[str, Any], Callable[[str], str]]:
    """The keys as they will be validated, and a function that names the file that set one."""
    path = None if isinstance(source, Mapping) else Path(source)
    budget = Budget(max_size)
    reader = _LayerReader(Origin(str(path or "config"), path.parent if path else Path()), budget)
    reader.add_file(source if isinstance(source, Mapping) else Path(source))
    for override in overrides:
        if isinstance(override, str):
            reader.add_override(override)
        else:
            reader.add_keys(override)
    merged, origins = merge([Layer(defaults or {}, reader.main), *reader.files, *reader.overrides])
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
    data = Config.all_spelt_out(_anchored(data, origins, reader.main))
    return translate_synth(data, source_of), source_of


def unused_run_folder(name: str) -> Path:
    folder = first = Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
    number = 1
    while folder.exists():
        number += 1
        folder = first.with_name(f"{first.name}-{number}")
    return folder


class _LayerReader:
    """Collects the layers of a config, within one budget. Overrides go on top of all files, config groups included."""

    def __init__(self, main: Origin, budget: Budget) -> None:
        self.main = main
        self.files: list[Layer] = []
        self.overrides: list[Layer] = []
        self._budget = budget

    def add_file(self, source: Path | Mapping[str, Any]) -> None:
        self.files += self._layers_of(source, ())

    def _layers_of(self, source: Path | Mapping[str, Any], chain: tuple[str, ...]) -> Iterator[Layer]:
        """Those of the files that `source` extends, and then its own."""
        if isinstance(source, Mapping):
            content, origin = source, self.main
        else:
            content, origin = read_config_file(source, self._budget), Origin(str(source), source.parent)
        self._budget.check(content, origin.name)
        parents = content.get("extends") or []
        for parent in parents if isinstance(parents, list) else [parents]:
            permit_files("extend a file of the server's")
            if not isinstance(parent, str | Path) or not str(parent).isprintable():
                raise InputError(f"{origin.name}: extends should be a file's name, or a list of them")
            if (real := os.path.realpath(path := origin.folder / parent)) in chain:
                raise InputError(f"{origin.name}: extends goes round in a circle through {path}")
            yield from self._layers_of(path, (*chain, real))
        yield Layer({key: value for key, value in content.items() if key != "extends"}, origin)

    def add_override(self, text: str) -> None:
        key, equals, raw = text.partition("=")
        if not equals or not all(key.split(".")):
            start = re.sub(r"(?s)(?<=[^A-Za-z_.]).+", "…", text[:100])  # the rest may be a secret
            raise InputError(f"an override is written key=value, such as loop.iterations=10, not {start!r}")
        is_section = key in Config.sections() or key in SynthTables.sections()
        groups = [self.main.folder / key / f"{raw}{suffix}" for suffix in _SUFFIXES] if is_section else []
        if path := next(filter(os.path.isfile, groups), None):
            return self._add_group(key, path)
        value = read_value(raw, self._budget)
        if key == "model" and isinstance(value, str):
            raise InputError(f"command line: there is no {groups[0]}. For a hub id or folder, write model.name={raw}")
        self.overrides.append(_nested(key, value, Origin(COMMAND_LINE, Path()), self._budget))
        return None

    def _add_group(self, section: str, path: Path) -> None:
        """It replaces what the files give for the section, and an earlier `section=NAME` or `section=null`."""
        self.files = [_without(layer, section) for layer in self.files]
        self.files += (Layer({section: layer.value}, layer.origin) for layer in self._layers_of(path, ()))
        self.overrides = [
            layer if isinstance(layer.value.get(section), Mapping) else _without(layer, section)
            for layer in self.overrides
        ]

    def add_keys(self, values: Mapping[str, Any]) -> None:
        """Dotted keys and their values."""
        origin = Origin(OVERRIDES, Path())
        self.overrides += (_nested(key, value, origin, self._budget) for key, value in values.items())


def _without(layer: Layer, section: str) -> Layer:
    return Layer({key: value for key, value in layer.value.items() if key != section}, layer.origin)


def _nested(key: str, value: Any, origin: Origin, budget: Budget) -> Layer:
    if not isinstance(key, str) or not all(parts := key.split(".")):
        raise InputError(f"{origin.name}: a key is written like loop.iterations, not {key!r:.100}")
    if len(parts) > MAX_DEPTH:
        raise InputError(too_deep(f"{origin.name}: {key:.60}"))
    for part in reversed(parts):
        value = {part: value}
    budget.check(value, f"{origin.name}: {key:.60}")
    return Layer(value, origin)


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
