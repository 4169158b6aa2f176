"""Names for the Python objects in a config, such as a lambda or an `Env`, so that the config itself holds only text.

In this process a reference is `<python accuracy 3fa9c2d1>`. A run folder has `<python accuracy>`, which names nothing.
"""

import inspect
import json
import re
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from sapwood.core.errors import InputError
from sapwood.core.traits import traits_of

_REFERENCE = re.compile(r"<python (\w+)( [0-9a-f]{8})?>")
_objects: dict[str, Any] = {}
_entries: dict[str, Callable[..., Any]] = {}


def reference_to(given: Any) -> str:
    """The same reference for the same object. The object is kept until the process ends."""
    reference = next((name for name, known in _objects.items() if known is given), None)
    reference = reference or f"<python {label_of(given)} {uuid.uuid4().hex[:8]}>"
    _objects[reference] = given
    _entries.pop(reference, None)  # its signature or traits may have been changed since
    return reference


def adopt(objects: Mapping[str, Any]) -> None:
    """In a worker, takes over the objects of the process that trains, by their references."""
    _objects.update(objects)


def is_reference(text: object) -> bool:
    return isinstance(text, str) and bool(_REFERENCE.fullmatch(text))


def is_live(text: object) -> bool:
    """Whether `text` refers to an object of this process."""
    return isinstance(text, str) and text in _objects


def saved_reference(text: str) -> str:
    """A reference without the part that differs between processes. Other text stays as it is."""
    return f"<python {found[1]}>" if (found := _REFERENCE.fullmatch(text)) else text


def object_of(reference: str) -> Any:
    if reference not in _objects:
        raise InputError(
            f"{saved_reference(reference)} stands for a Python object that another program gave. Give the object "
            "itself, from Python, or put it in a file and write file.py:NAME."
        )
    return _objects[reference]


def label_of(given: Any) -> str:
    """The name of a function or class, or of an instance's class."""
    while isinstance(given, partial) and not hasattr(given, "__name__"):
        given = given.func
    name = getattr(given, "__name__", None)
    return re.sub(r"\W+", "_", (name if isinstance(name, str) else type(given).__name__).strip("<>"))[:60] or "object"


def entry_of(reference: str, is_class_registry: bool) -> Callable[..., Any]:
    """The object as a registry's entry. Where entries are classes, an instance becomes a function that returns it."""
    if reference not in _entries:
        given = object_of(reference)
        is_instance = is_class_registry and not (inspect.isroutine(given) or isinstance(given, partial))
        _entries[reference] = given if isinstance(given, type) else _entry(given, is_instance)
    return _entries[reference]


def _entry(given: Any, is_instance: bool) -> Callable[..., Any]:
    """It can be hashed, as a dataclass's instance can't, and has as options only those that a config can hold."""
    inner, arguments, bound = given, tuple[Any, ...](), dict[str, Any]()
    while isinstance(inner, partial):
        arguments, bound = inner.args + arguments, inner.keywords | bound
        inner = inner.func
    entry = partial(_itself, given) if is_instance else partial(inner, *arguments, **bound)
    try:
        signature = inspect.signature(entry)
    except (TypeError, ValueError):
        raise InputError(f"can't read the parameters of {label_of(given)}. Call it from a lambda.") from None
    shown = [x for x in signature.parameters.values() if x.name not in bound and not _has_object_as_default(x)]
    vars(entry).update(
        __name__=label_of(given),
        __module__=getattr(inner, "__module__", None) or type(inner).__module__,
        __signature__=signature.replace(parameters=shown),
    )
    owners: list[Any] = [x for x in (given, inner, type(inner)) if getattr(x, "sapwood_traits", [None])[0] is x]
    return traits_of(owners[0] if owners else inner)(entry)


def _itself(given: Any) -> Any:
    return given


def _has_object_as_default(parameter: inspect.Parameter) -> bool:
    if parameter.kind is not parameter.KEYWORD_ONLY or parameter.default is parameter.empty:
        return False
    try:
        json.dumps(parameter.default, allow_nan=False)
    except (TypeError, ValueError):
        return True
    return False
