"""Puts references in place of the functions, classes and environments that a config is given in Python."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from sapwood.config.annotations import class_in, item_type
from sapwood.config.base import Section
from sapwood.config.choice import Choice, EnvChoice, PolicyChoice
from sapwood.core.errors import InputError
from sapwood.core.objects import is_live, is_reference, label_of, object_of, reference_to, saved_reference

_FUNCTION = "function"
"""An agent's option. It holds a reference to a function, so it may be given the function itself."""


def is_object(value: Any, choice: type[Choice]) -> bool:
    """Whether it is an entry itself, and not its name or its section."""
    if choice is EnvChoice:
        return not isinstance(value, str | int | float | Path | Mapping | list | tuple | Section | None)
    return callable(value)


def named(value: Any, choice: type[Choice]) -> Any:
    """The section that a choice's object stands for, alone or as its `name`. Any other value is returned as it is."""
    section = value if isinstance(value, Mapping) else {"name": value}
    if not is_object(given := section.get("name"), choice):
        return value
    if choice is PolicyChoice:
        raise InputError("policy can't be a Python object, since export needs its code. Write it as file.py:NAME.")
    own = _path_of(given)
    builtins = choice.registry.builtins if hasattr(choice, "registry") else {}
    return {**section, "name": next((name for name, x in builtins.items() if x == own), None) or reference_to(given)}


def with_references(value: Any, annotation: Any) -> Any:
    """A copy of `value`, whose type is `annotation`. An object that no key takes stays, for validation to refuse."""
    if not _has_object(value):
        return value
    if section := class_in(annotation, Section):
        value = section.spelt_out(named(value, section) if issubclass(section, Choice) else value)
        types = types_of_keys(section, value) if isinstance(value, Mapping) else None
        if types and section is EnvChoice and callable(value.get(_FUNCTION)) and _is_agent(value.get("name")):
            value = {**value, _FUNCTION: reference_to(value[_FUNCTION])}
        return {k: with_references(x, types.get(k)) for k, x in value.items()} if types else value
    if isinstance(value, list):
        items = [with_references(item, item_type(annotation)) for item in value]
        part = class_in(item_type(annotation), Choice)
        return _labelled(items) if part and "label" in part.model_fields else items
    if isinstance(value, Mapping):
        return {k: with_references(x, item_type(annotation)) for k, x in value.items()}
    return value


def _is_agent(name: object) -> bool:
    """Any other environment with a `function` option could not resolve a reference."""
    bases = getattr(EnvChoice.permitted_entry(name), "__mro__", ()) if isinstance(name, str) else ()
    return EnvChoice.registry.builtins["agent"] in map(_path_of, bases)


def _path_of(given: Any) -> str:
    return f"{getattr(given, '__module__', '')}:{getattr(given, '__qualname__', '')}"


def _has_object(value: Any) -> bool:
    if isinstance(value, Mapping | list):
        return any(map(_has_object, value.values() if isinstance(value, Mapping) else value))
    return is_live(value) or is_object(value, EnvChoice)


def types_of_keys(section: type[Section], given: Mapping[str, Any]) -> dict[str, Any]:
    """With a choice's options. Empty if its entry can't be found."""
    fields = dict(section.model_fields)
    if issubclass(section, Choice) and isinstance(name := given.get("name", section.default), str):
        try:
            fields |= section.options_schema(name).model_fields
        except ValueError:  # validation reports it
            return {}
    return {field.alias or key: field.annotation for key, field in fields.items()}


def _labelled(parts: list[Any]) -> list[Any]:
    """Labels each object with its own name. Parts that share one, as lambdas do, also get their place in the list."""

    def own_label(part: Any) -> str:
        name = (part.get("label") or part.get("name")) if isinstance(part, Mapping) else part
        return label_of(object_of(str(name))) if is_live(name) else str(name).rpartition(":")[2]

    counts, labelled = Counter(map(own_label, parts)), []
    for place, part in enumerate(parts, start=1):
        if isinstance(part, Mapping) and is_live(part.get("name")) and not part.get("label"):
            label = own_label(part)
            part = {**part, "label": f"{label}_{place}" if counts[label] > 1 else label}
        labelled.append(part)
    return labelled


def refuse_objects(data: Mapping[str, Any]) -> None:
    """For a job, which another process runs."""
    if keys := [key for key, reference in references_in(data) if is_live(reference)]:
        raise InputError(
            f"a job can't be given a Python object ({', '.join(keys)}). Put it in a file and write file.py:NAME, or "
            "train in this process with sapwood.train."
        )


def references_in(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """The dotted key that each object in a config was given as, and its reference."""
    if isinstance(value, Mapping | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from references_in(item, (*path, str(key)))
    elif is_reference(value) and path[-1] in ("name", _FUNCTION):
        yield ".".join(path).removesuffix(".name"), value


def objects_in(config: Section) -> dict[str, Any]:
    """The objects that a config was given, by their dotted keys."""
    return {key: object_of(x) for key, x in references_in(config.model_dump(mode="json")) if is_live(x)}


def objects_to_pass(references: Mapping[str, str]) -> str:
    """The overrides that give these objects again, as Python code."""
    labels = {key: saved_reference(reference)[len("<python ") : -1] for key, reference in references.items()}
    pairs = (f'"{key}": {"lambda ..." if label == "lambda" else label}' for key, label in labels.items())
    return f"{{{', '.join(pairs)}}}"


def require_objects(data: Mapping[str, Any], folder: Path) -> None:
    """Raises if the config of the run in `folder` still lacks an object that the run was given."""
    if not (missing := {key: x for key, x in references_in(data) if not is_live(x)}):
        return
    given, run = objects_to_pass(missing), repr(str(folder))
    in_files = shlex.join(f"{key}=FILE.py:NAME" for key in missing)
    raise InputError(
        f"{folder} was given Python objects, which a run folder doesn't keep: {', '.join(missing)}. Pass them again:\n"
        f"  sapwood.resume({run}, {given})\n"
        f"  sapwood.OfflineEvaluator({run}, {given}).evaluate()\n"
        f"Or put them in a file, and add {in_files} to this command."
    )
