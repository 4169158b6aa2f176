"""What every config section has in common, and how a failed check becomes a message."""

import difflib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, WrapValidator, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from sapwood.config.permissions import permit_files
from sapwood.core.errors import InputError, suggest
from sapwood.system.secrets import hide_secrets, is_secret_option

MAX_PATH_LENGTH = 4096
MAX_ERRORS_SHOWN = 20


class Written(str):
    """A string that remembers the folder of the file that it was written in, in case it turns out to be a path."""

    folder: Path

    @classmethod
    def at(cls, text: object, folder: Path) -> Self:
        written = cls(text)
        written.folder = folder
        return written


def locate(path: Any) -> Any:
    """Makes a path absolute, relative to its config file's folder or else the working directory."""
    if not isinstance(path, str | Path):
        return path
    permit_files(f"use the server's files ({path})", Path(path))
    if len(str(path)) > MAX_PATH_LENGTH:
        raise InputError(f"a path can have at most {MAX_PATH_LENGTH:,} characters")
    return Path(os.path.realpath(getattr(path, "folder", Path()) / os.path.expanduser(path)))


def _as_text(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


Text = Annotated[str, BeforeValidator(_as_text)]
"""Takes `7` or `true` as the text that was typed."""
FilePath = Annotated[Path, BeforeValidator(locate)]


def or_auto(wanted: str) -> WrapValidator:
    """For a key that also takes `auto`. Without it, a wrong value would get an error for each arm of the union."""

    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise PydanticCustomError("or_auto", f"should be {wanted}, or auto") from None

    return WrapValidator(validate)


class Section(BaseModel):
    """Frozen, and strict about keys. Made directly with wrong values, it raises pydantic's `ValidationError`."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True, hide_input_in_errors=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if data is None:  # a heading with nothing under it
            return {}
        if isinstance(data, Mapping) and cls.model_config["extra"] == "forbid":
            known = {field.alias or name: field for name, field in cls.model_fields.items()}
            for key, value in data.items():
                if key not in known:
                    raise PydanticCustomError("unknown_key", "unknown key {key}", {"key": key, "known": list(known)})
                if isinstance(value, bool) and known[key].annotation in (int, float):
                    raise ValueError(f"{key} must be a number, not {str(value).lower()}")
        return data

    @classmethod
    def spelt_out(cls, data: Any) -> Any:
        """The keys that a short form stands for, if the section has one."""
        return data

    @classmethod
    def all_spelt_out(cls, data: Any) -> Any:
        """A copy with the short form of each of its sections spelt out, for code that reads it before validation."""
        if not isinstance(data := cls.spelt_out(data), dict):
            return data
        return data | {key: kind.all_spelt_out(data[key]) for key, kind in cls.sections().items() if key in data}

    def refuse_changed(self, keys: tuple[str, ...], reason: str) -> None:
        for key in keys:
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} would be ignored, because {reason}")

    @classmethod
    def parse(cls, data: Any, source_of: Callable[[str], str] | None = None) -> Self:
        """Validates, or raises an `InputError` with a line per error. `source_of` names the file that set a key."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            faults = (_describe(x, list(cls.key_paths())) for x in _first_faults(error))
            lines = [f"{source_of(path)}: {text}" if source_of else text for path, text in faults]
            lines += [f"and {more:,} more errors"] if (more := error.error_count() - len(lines)) else []
            raise InputError(hide_secrets("\n".join(lines))) from None
        except (RecursionError, OverflowError) as error:  # as from compiling a pattern
            raise InputError(f"a value in the config is too large or too deeply nested: {error}") from None
        except OSError as error:  # a path that can't be looked at
            raise InputError(f"can't read {error.filename!s:.200}: {error.strerror}") from None

    @classmethod
    def sections(cls) -> dict[str, type["Section"]]:
        """The keys whose values are sections, including those that are off by default."""
        return {
            name: kind
            for name, field in cls.model_fields.items()
            for kind in (get_args(field.annotation) if field.default is None else [field.annotation])
            if isinstance(kind, type) and issubclass(kind, Section)
        }

    @classmethod
    def key_paths(cls) -> Iterator[str]:
        sections = cls.sections()
        for name in cls.model_fields:
            yield name
            if name in sections:
                yield from (f"{name}.{path}" for path in sections[name].key_paths())


def _first_faults(error: ValidationError) -> list[ErrorDetails]:
    if error.error_count() <= 10_000:
        return error.errors(include_url=False)[:MAX_ERRORS_SHOWN]
    return [json.JSONDecoder().raw_decode(error.json(include_url=False, include_input=False), 1)[0]]  # far smaller


def _describe(fault: ErrorDetails, schema: list[str]) -> tuple[str, str]:
    """The dotted path of a validation error, and a sentence about it."""
    path = ".".join(str(part) for part in fault["loc"] if "[" not in str(part))  # brackets mark a union's arm
    prefix = f"{path}." if path else ""
    if fault["type"] == "unknown_key":
        key, known = str(fault["ctx"]["key"]), fault["ctx"]["known"]
        return prefix + key, f"unknown key {prefix}{key}. {_hint(key, prefix, known, schema)}"
    if fault["type"] == "missing":
        return path, f"{path} is required"
    if fault["type"] == "value_error":
        return path, f"{path}: {fault['ctx']['error']}" if path else str(fault["ctx"]["error"])
    if fault["type"] == "string_type" and isinstance(fault.get("input"), dict):
        return path, f"{path} should be text. If it is a template that starts with a brace, put it in quotes."
    wanted = "should be a section of keys and values" if fault["type"] == "model_type" else fault["msg"]
    return path, f"{path} {wanted.removeprefix('Input ')}{_instead(path, fault['input']) if 'input' in fault else ''}"


def _instead(path: str, given: Any) -> str:
    """Quotes a wrong value, unless it may hold a secret, however short."""
    if any(map(is_secret_option, path.split("."))):
        return ""
    if isinstance(given, Mapping | list | tuple) and re.search(r"[{:]", repr(given)):
        return f", not {'a section' if isinstance(given, Mapping) else 'a list'}"
    shown = hide_secrets(repr(given))
    return f", not {shown:.200}{'…' * (len(shown) > 200)}"


def _hint(key: str, prefix: str, known: list[str], schema: list[str]) -> str:
    """A key of this name in another section is likelier to be meant than a look-alike in this one."""
    key = "learning_rate" if key == "lr" else key
    here = {name: prefix + name for name in known}
    elsewhere = {path.rpartition(".")[2]: path for path in reversed(schema)}
    if key in elsewhere:
        return f"Did you mean {elsewhere[key]}?"
    for candidates, cutoff in ((here, 0.6), (elsewhere, 0.8)):
        if close := difflib.get_close_matches(key, candidates, n=1, cutoff=cutoff):
            return f"Did you mean {candidates[close[0]]}?"
    return suggest(key, known) if known else "The chosen entry has no options."
