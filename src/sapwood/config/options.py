"""The schema of a registry entry's options, read from its signature."""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, get_args, get_origin

from pydantic import Field, create_model
from pydantic.functional_validators import BeforeValidator

from sapwood.config.annotations import arms
from sapwood.config.base import Section, locate
from sapwood.core.reward_form import RewardForm, unwrap_partial

UNSET = inspect.Parameter.empty
_SCHEMAS: dict[tuple[int, int, bool], tuple[Callable[..., Any], type[Section]]] = {}
"""Keyed by an entry's id, since a callable may be unhashable. The entry is kept, so that its id isn't reused."""


def schema_of_options(entry: Callable[..., Any], arguments: int, form: RewardForm | None = None) -> type[Section]:
    if (key := (id(entry), arguments, form is None)) not in _SCHEMAS:
        _SCHEMAS[key] = entry, create_model("Options", __base__=Section, **_option_fields(entry, arguments, form))
    return _SCHEMAS[key][1]


def _option_fields(entry: Callable[..., Any], arguments: int, form: RewardForm | None) -> dict[str, Any]:
    """A function's options are its keyword-only parameters; a class's are all but the first `arguments`.

    A reward that is called by name may also be given any other parameter, which otherwise comes from a column.
    """
    is_class, is_by_name = isinstance(entry, type), form is not None and form.kind != "positional"
    fields: dict[str, Any] = {}
    annotation: Any
    for place, (name, parameter) in enumerate(inspect.signature(entry).parameters.items()):
        is_keyword, is_plain = (
            parameter.kind is parameter.KEYWORD_ONLY,
            parameter.kind is parameter.POSITIONAL_OR_KEYWORD,
        )
        if form and name in form.supplied:
            continue
        # An object that `functools.partial` holds, such as a tokenizer, can't be saved with the config.
        is_object = form and name in form.filled and not isinstance(parameter.default, str | int | float | list | dict)
        if is_object or (form and is_by_name and (is_plain or (is_keyword and (form.has_kwargs or form.filled)))):
            annotation, field = _scalar_type(parameter, entry), Field(UNSET, alias=name, validate_default=False)
        elif is_keyword or (is_class and place >= arguments and is_plain):
            annotation = _type_of(parameter, entry)
            default = ... if parameter.default is parameter.empty else parameter.default
            field = Field(default, alias=name, validate_default=default is not None)
        else:
            continue
        if Path in (annotation, *get_args(annotation)):
            annotation = Annotated[annotation, BeforeValidator(locate)]
        # The prefix lets an option be called `schema` or `json`, which pydantic keeps for itself.
        fields[f"option_{name}"] = annotation, field
    return fields


def _type_of(parameter: inspect.Parameter, entry: Callable[..., Any]) -> Any:
    """Evaluated for options only, since the type of a tensor argument may not be importable."""
    annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
    return eval(annotation, _namespace(entry)) if isinstance(annotation, str) else annotation


def _scalar_type(parameter: inspect.Parameter, entry: Callable[..., Any]) -> Any:
    """A parameter's type if it is a number, text or a path. Any other may be a column's or an object's: `Any`."""
    try:
        annotation = _type_of(parameter, entry)
    except (NameError, AttributeError, TypeError, SyntaxError):
        return Any
    types = [arm for arm in arms(annotation) if isinstance(arm, type) or get_origin(arm)]
    return annotation if types and all(arm in (str, int, float, bool, Path, NoneType) for arm in types) else Any


def _namespace(entry: Callable[..., Any]) -> dict[str, Any]:
    entry = unwrap_partial(entry)[0]
    function = inspect.unwrap(entry.__init__ if isinstance(entry, type) else entry)  # type: ignore[misc]
    return getattr(function, "__globals__", None) or vars(sys.modules[entry.__module__])
