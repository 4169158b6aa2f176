"""Composes a config from a file, the files that it extends and `key=value` overrides, and then validates it."""

import time
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from sapwood.config.base import Written
from sapwood.config.permissions import permit_files, permit_interpolations
from sapwood.config.schema import Config
from sapwood.config.syntax import read_config_file, read_value
from sapwood.config.synth import translate_synth
from sapwood.config.upgrade import values_before_keys
from sapwood.core.errors import InputError
from sapwood.core.limits import check_size

MAX_CONFIG_SIZE = 1_500_000
"""Small enough that a run's own copy, at up to four bytes a character, is within the limit on a file."""
_SUFFIXES = (".yaml", ".yml", ".toml")
_CHOICES = ("env", "env.reward", "loop.advantage", "loop.loss")


def load_config(source: str | Path | Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """`source` is a YAML or TOML file, or its content. Each override is `dotted.key=value`."""
    data, source_of = compose(source, overrides)
    if data.get("output_dir") is None:
        data["output_dir"] = unused_run_folder("run" if isinstance(source, Mapping) else Path(source).stem)
    return Config.parse(data, source_of)


def load_continued_config(source: Path, overrides: Sequence[str], saved: Path) -> Config:
    """The config that continues a run. Keys that are newer than its `saved` config default to how it ran."""
    return Config.parse(*compose(source, overrides, values_before_keys(read_config_file(saved))))


def compose(
    source: str | Path | Mapping[str, Any],
    overrides: Sequence[str | Mapping[str, Any]] = (),
    defaults: Mapping[str, Any] | None = None,
) -> tuple[dict[str, Any], Callable[[str], str]]:
    """The keys as they will be validated, and a function that names the file that set one."""
    path = None if isinstance(source, Mapping) else Path(source)
    builder = _ConfigBuilder(_Origin(str(path or "config"), path.parent if path else Path()))
    builder.add_layer(defaults or {}, builder.main)
    builder.add_layer(source if isinstance(source, Mapping) else read_config_file(Path(source)), builder.main)
    for override in overrides:
        if isinstance(override, str):
            builder.override(override)
        else:
            for key, value in override.items():
                builder.set(key, value, _Origin("overrides", Path()))

    def source_of(key: str) -> str:
        return builder.origin_of(key).name

    return translate_synth(builder.resolve(), source_of), source_of


def unused_run_folder(name: str) -> Path:
    folder = first = Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
    number = 1
    while folder.exists():
        number += 1
        folder = first.with_name(f"{first.name}-{number}")
    return folder


@dataclass(frozen=True)
class _Origin:
    name: str
    folder: Path


@dataclass
class _ConfigBuilder:
    """The merged keys so far, and where each was set: for messages, and to anchor relative paths."""

    main: _Origin
    data: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, _Origin] = field(default_factory=dict)

    def add_layer(
        self, layer: Mapping[str, Any], origin: _Origin, section: str = "", chain: tuple[Path, ...] = ()
    ) -> None:
        check_size(layer, MAX_CONFIG_SIZE, origin.name)
        parents = layer.get("extends") or []
        for parent in parents if isinstance(parents, list) else [parents]:
            permit_files("extend a file of the server's")
            path = origin.folder / str(parent)
            if path.resolve() in chain:
                raise InputError(f"{origin.name}: extends goes round in a circle through {path}")
            self.add_layer(read_config_file(path), _Origin(str(path), path.parent), section, (*chain, path.resolve()))
        own = {key: value for key, value in layer.items() if key != "extends"}
        self._merge(self.data, {section: own} if section else own, origin)

    def override(self, text: str) -> None:
        key, equals, raw = text.partition("=")
        if not equals or not all(key.split(".")):
            raise InputError(f"an override is written key=value, such as loop.iterations=10, not {text!r}")
        groups = [self.main.folder / key / f"{raw}{suffix}" for suffix in _SUFFIXES]
        if path := next((path for path in groups if _is_file(path)), None):
            self.data.pop(key, None)
            self.add_layer(read_config_file(path), _Origin(str(path), path.parent), section=key)
            return
        value = read_value(raw)
        if key == "model" and isinstance(value, str):
            raise InputError(f"command line: there is no {groups[0]}. For a hub id or folder, write model.name={raw}")
        self.set(key, value, _Origin("command line", Path()))

    def set(self, key: str, value: Any, origin: _Origin) -> None:
        for part in reversed(key.split(".")):
            value = {part: value}
        check_size(value, MAX_CONFIG_SIZE, f"{origin.name}: {key:.60}")
        self._merge(self.data, value, origin)

    def _merge(self, old: dict[str, Any], new: Mapping[str, Any], origin: _Origin, prefix: str = "") -> None:
        for key, value in new.items():
            path = f"{prefix}{key}"
            if path in _CHOICES:
                value = {"name": value} if isinstance(value, str) else value
                # Options belong to their entry, so picking another entry drops them.
                if isinstance(value, Mapping) and isinstance(previous := old.get(key), dict):
                    names = {side["name"] for side in (previous, value) if isinstance(side.get("name"), str)}
                    old[key] = previous if len(names) < 2 else {}
            if isinstance(value, Mapping) and isinstance(items := old.get(key), list) and _are_indices(value, items):
                by_index = {str(index): item for index, item in enumerate(items)}
                self._merge(by_index, value, origin, f"{path}.")
                old[key] = list(by_index.values())
            elif isinstance(value, Mapping):
                if not isinstance(old.get(key), dict):
                    old[key] = {}
                    self.origins[path] = origin
                self._merge(old[key], value, origin, f"{path}.")
            # An empty heading adds nothing, but it turns off a section that is off by default.
            elif value is not None or prefix or not isinstance(old.get(key), dict) or key in ("cluster", "engine"):
                old[key] = deepcopy(value) if isinstance(value, list) else value  # an override may reach into it
                self.origins[path] = origin

    def origin_of(self, path: str) -> _Origin:
        while path and path not in self.origins:
            path = path.rpartition(".")[0]
        return self.origins.get(path, self.main)

    def resolve(self) -> dict[str, Any]:
        map_text(self.data, lambda _, text: permit_interpolations(text))
        try:
            tree = OmegaConf.create(self.data, flags={"allow_objects": True})
            resolved = OmegaConf.to_container(tree, resolve=True, throw_on_missing=True)
        except OmegaConfBaseException as error:
            key = str(error.full_key).replace("[", ".").replace("]", "")
            if isinstance(error, MissingMandatoryValue):
                problem = f"has no value. Give it as {key}=VALUE."
            else:
                problem = rf"can't be filled in: {str(error).splitlines()[0]}. For a plain ${{, write \${{."
            raise InputError(f"{self.origin_of(key).name}: {key} {problem}") from None
        check_size(resolved, MAX_CONFIG_SIZE, self.main.name)
        return map_text(resolved, self._with_folder)

    def _with_folder(self, path: str, text: str) -> Written:
        written = Written(text)
        written.folder = self.origin_of(path).folder
        return written


def map_text(value: Any, change: Callable[[str, str], str], path: str = "") -> Any:
    """A copy of nested data, with `change(dotted path, text)` in place of each string."""
    prefix = f"{path}." if path else ""
    if isinstance(value, dict):
        return {key: map_text(item, change, f"{prefix}{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_text(item, change, f"{prefix}{index}") for index, item in enumerate(value)]
    return change(path, value) if isinstance(value, str) else value


def _are_indices(keys: Mapping[str, Any], items: list[Any]) -> bool:
    return bool(keys) and all(str(key).isdecimal() and int(key) < len(items) for key in keys)


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # a long value is too long to be a file's name
        return False
