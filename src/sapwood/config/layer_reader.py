"""Reads a config's layers: its file, the files that it extends, its config groups and its overrides."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from sapwood.config.budget import Budget
from sapwood.config.merging import COMMAND_LINE, OVERRIDES, Layer, Origin
from sapwood.config.permissions import permit_files
from sapwood.config.schema import Config
from sapwood.config.syntax import read_config_file, read_value
from sapwood.config.synth import SynthTables
from sapwood.core.errors import InputError
from sapwood.core.limits import MAX_DEPTH, too_deep

_SUFFIXES = (".yaml", ".yml", ".toml")


class LayerReader:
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
