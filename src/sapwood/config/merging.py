"""Merges a config's layers. Each key is decided once from all of them, so the order of distinct keys can't matter.

The schema says which keys are choices or have a short form, down to the options of a user's own entry.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from sapwood.config.annotations import class_in, item_type
from sapwood.config.base import Section, Written
from sapwood.config.choice import Choice
from sapwood.config.interpolation import interpolate
from sapwood.config.python_objects import named
from sapwood.config.schema import Config
from sapwood.core.errors import InputError
from sapwood.core.objects import is_live, is_reference

COMMAND_LINE, OVERRIDES = "command line", "overrides"
"""What messages call the two kinds of override."""


@dataclass(frozen=True, eq=False)
class Origin:
    """One file or override: for messages, and to anchor relative paths."""

    name: str
    folder: Path

    @property
    def is_override(self) -> bool:
        return self.name in (COMMAND_LINE, OVERRIDES)


@dataclass(frozen=True)
class Layer:
    """What one file or override gives for the whole config, or for one key."""

    value: Any
    origin: Origin


LazyType = Callable[[], Any]
"""Gives a key's type annotation. It is called only where layers meet, since it may import the user's code."""


def merge(layers: Sequence[Layer]) -> tuple[dict[str, Any], dict[tuple[str, ...], Origin]]:
    """The merged keys, and each one's origin by its path. A key that has none shares its parent's."""
    merger = _Merger()
    return merger.merge_keys(layers, lambda: Config, ()), merger.origins


class _Merger:
    def __init__(self) -> None:
        self.origins: dict[tuple[str, ...], Origin] = {}

    def merge(self, layers: Sequence[Layer], kind: LazyType, path: tuple[str, ...]) -> Any:
        if len(path) == 1 and _ignores_empty_heading(path[0], layers):
            layers = [layer for layer in layers if layer.value is not None] or layers
        if len(layers) > 1 and _has_mapping(layers) and (section := class_in(kind(), Section)):
            if issubclass(section, Choice):
                layers = [replace(layer, value=named(layer.value, section)) for layer in layers]
            layers = [replace(layer, value=section.spelt_out(layer.value)) for layer in layers]
            layers = _of_last_entry(layers, section) if issubclass(section, Choice) else layers
        base = max((place for place, layer in enumerate(layers) if not isinstance(layer.value, Mapping)), default=-1)
        patches = layers[base + 1 :]
        if base >= 0 and isinstance(layers[base].value, list | tuple) and all(map(_sets_items, patches)):
            early = [layer for layer in layers[:base] if layer.origin.is_override and _sets_items(layer)]
            return self._merge_items(layers[base], [*early, *patches], kind, path)
        is_expression = base >= 0 and isinstance(text := layers[base].value, str) and text.startswith("${")
        if is_expression and patches and patches[0].origin.is_override:
            raise InputError(f"{patches[0].origin.name}: {'.'.join(path)} is a ${{...}}, so a part of it can't be set")
        self.origins[path] = (patches[0] if patches else layers[base]).origin
        return self.merge_keys(patches, kind, path) if len(patches) > 1 else layers[-1].value

    def merge_keys(self, layers: Sequence[Layer], kind: LazyType, path: tuple[str, ...]) -> dict[Any, Any]:
        by_key: dict[str, tuple[Any, list[Layer]]] = {}
        for layer in layers:
            for key, value in layer.value.items():  # by its text, since an override spells the key 1 as "1"
                by_key.setdefault(str(key), (key, []))[1].append(Layer(value, layer.origin))
        fields = cache(partial(_fields, kind, by_key.get("name", (None, []))[1]))
        return {
            key: self.merge(own, partial(_type_of_key, kind, fields, text), (*path, text))
            for text, (key, own) in by_key.items()
        }

    def _merge_items(self, base: Layer, patches: Sequence[Layer], kind: LazyType, path: tuple[str, ...]) -> list[Any]:
        self.origins[path], items = base.origin, list(base.value)
        by_index: dict[int, list[Layer]] = {}
        for patch in patches:
            for key, value in patch.value.items():
                if len(str(key)) > 9 or int(key) >= len(items):
                    has = f"has {len(items)} items, which are numbered from 0"
                    raise InputError(f"{patch.origin.name}: {'.'.join(path)} {has}, so it has no item {key!s:.20}")
                by_index.setdefault(int(key), [Layer(items[int(key)], base.origin)]).append(Layer(value, patch.origin))
        for index, own in by_index.items():
            items[index] = self.merge(own, lambda: item_type(kind()), (*path, str(index)))
        return items


def _has_mapping(layers: Sequence[Layer]) -> bool:
    return any(isinstance(layer.value, Mapping) for layer in layers)


def _sets_items(layer: Layer) -> bool:
    return isinstance(layer.value, Mapping) and bool(layer.value) and all(str(key).isdecimal() for key in layer.value)


def _ignores_empty_heading(key: str, layers: Sequence[Layer]) -> bool:
    """An empty heading adds nothing, but it turns off a section that is off by default."""
    return Config.model_fields[key].default is not None if key in Config.sections() else _has_mapping(layers)


def _of_last_entry(layers: Sequence[Layer], choice: type[Choice]) -> list[Layer]:
    """Options belong to their entry, so naming another drops them. An override that names none is for the last one."""
    names = [layer.value.get("name") if isinstance(layer.value, Mapping) else None for layer in layers]
    last = next((name for name in reversed(names) if name is not None), None)
    if is_reference(last) or ":" in str(last):  # code that replaces a saved run's Python object gets its options
        names = [last if is_reference(name) and not is_live(name) else name for name in names]
    others = [place for place, name in enumerate(names) if name not in (None, last)]
    dropped, kept = {layers[place].origin for place in others}, list(layers)
    for place, layer in enumerate(layers if others else ()):
        is_stale = layer.origin in dropped and names[place] != last if layer.origin.is_override else place <= others[-1]
        if is_stale and isinstance(layer.value, Mapping):
            # A part's weight, for one, is not an option of its entry.
            own = {key: x for key, x in layer.value.items() if key in choice.model_fields and key != "name"}
            kept[place] = Layer(own, layer.origin)
    return kept


def _fields(kind: LazyType, names: Sequence[Layer]) -> dict[str, Any] | None:
    """The type of each key of a section, or of the entry that `names` end with. None if that entry can't be found."""
    if not (model := class_in(kind(), BaseModel)):
        return {}
    fields = dict(model.model_fields)
    if issubclass(model, Choice):
        try:
            name = model.default
            if names:
                name = Written.at(interpolate({"name": names[-1].value})["name"], names[-1].origin.folder)
            if not name or model is Choice:
                return None
            fields |= model.options_schema(name).model_fields
        except ValueError:  # validation reports it
            return None
    return {field.alias or key: field.annotation for key, field in fields.items()}


def _type_of_key(kind: LazyType, fields: Callable[[], dict[str, Any] | None], key: str) -> Any:
    """Under an entry that is not known yet, such as one named by `${key}`, any option may be a choice."""
    return Choice if (known := fields()) is None else known.get(key) if known else item_type(kind())
