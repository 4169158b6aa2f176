"""Reads the type annotation of a config key, before the config is validated."""

from collections.abc import Iterator
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

_Class = TypeVar("_Class")


def arms(annotation: Any) -> Iterator[Any]:
    """The types that an annotation allows, without `Annotated` and unions."""
    if get_origin(annotation) in (Annotated, Union, UnionType):
        for argument in get_args(annotation):
            yield from arms(argument)
    else:
        yield annotation


def class_in(annotation: Any, base: type[_Class]) -> type[_Class] | None:
    return next((arm for arm in arms(annotation) if isinstance(arm, type) and issubclass(arm, base)), None)


def item_type(annotation: Any) -> Any:
    """That of a list's items or a mapping's values."""
    for arm in arms(annotation):
        if arguments := [argument for argument in get_args(arm) if argument is not ...]:
            return arguments[-1]
    return None
