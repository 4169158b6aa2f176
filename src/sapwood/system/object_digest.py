"""A fingerprint of a function or other object that a config was given, so that a run can tell that it was edited.

It is taken from the object and not from its file, which in a notebook doesn't exist and in a script also has settings.
"""

import dataclasses
import dis
import hashlib
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date, time, timedelta
from enum import Enum
from functools import cache, cached_property, partial
from numbers import Number
from pathlib import PurePath
from types import BuiltinMethodType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
from pydantic import BaseModel

from sapwood.system.secrets import is_secret_option

_PLAIN = (str, bytes, Number, np.generic, PurePath, Enum, date, time, timedelta, range, type(None))
_LAYOUT = {"NOP", "EXTENDED_ARG", "PUSH_NULL"}
"""Instructions that come and go with the layout of the lines, or between a script and a notebook's cell."""
_MAX_DEPTH = 40
_as_begun: dict[str, str] = {}


def object_digest(given: Any) -> str:
    """A hash of the user's own code in `given`, and of the values that it holds or refers to.

    A library's object counts by its type alone, unless it is `given` itself or a record. Secrets don't count.
    """
    walk = _Walk()
    walk.add(given, 0)
    return _as_begun.get(found := walk.digest.hexdigest(), found)


def count_as_unchanged(given: Any, digest: str) -> None:
    """From now on `given`, as it is, has this earlier digest. What a run does to a counter or a cache is no edit."""
    _as_begun[object_digest(given)] = digest


@cache
def _is_own(module: str | None) -> bool:
    """Whether it is the user's, and not an installed one."""
    package = (module or "").partition(".")[0]
    if package == "sapwood" or package in sys.stdlib_module_names - {"__main__"}:
        return False
    installed = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    return package == "__main__" or not str(getattr(sys.modules.get(module or ""), "__file__", "")).startswith(
        installed
    )


class _Walk:
    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        self._seen: dict[int, Any] = {}

    def add(self, value: Any, depth: int) -> None:
        if isinstance(value, _PLAIN):
            self.digest.update(f"{value!r}\0".encode(errors="replace"))
        elif depth < _MAX_DEPTH and id(value) not in self._seen:
            if not isinstance(value, tuple | frozenset):  # whether equal constants are shared is the compiler's choice
                self._seen[id(value)] = value
            for part in _parts(value, is_given=not depth):
                self.add(part, depth + 1)
            self.digest.update(b"\1")


def _parts(value: Any, is_given: bool) -> Iterable[Any]:
    match value:
        case dict() | MappingProxyType():  # any other mapping may be `os.environ`, or a whole database
            return _items(value.items())
        case list() | tuple():
            return value
        case set() | frozenset():
            return sorted(repr(x) if isinstance(x, (*_PLAIN, tuple)) else type(x).__name__ for x in value)
        case re.Pattern():
            return value.pattern, value.flags
        case np.ndarray():
            return value.tolist() if value.dtype == object else (value.shape, value.tobytes())
        case partial():
            return value.func, value.args, value.keywords
        case MethodType():
            return value.__func__, value.__self__
        case BuiltinMethodType():
            return value.__name__, value.__self__
        case FunctionType():
            return _function_parts(value)
        case CodeType():
            return _code_parts(value)
        case property() | cached_property():
            return [value.fget if isinstance(value, property) else value.func]
        case ModuleType():
            return [] if _is_own(value.__name__) else [value.__name__]
        case type():
            return _class_parts(value)
        case BaseModel():
            return type(value), dict(value)
        case staticmethod() | classmethod():
            return [value.__func__]
    if wrapped := getattr(value, "__dict__", {}).get("__wrapped__"):
        return [wrapped]  # such as a cached function
    if dataclasses.is_dataclass(value) or _is_own(type(value).__module__) or is_given:
        slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
        return type(value), *_items((slots | getattr(value, "__dict__", {})).items())
    return type(value).__qualname__, value.__name__ if callable(value) and hasattr(value, "__name__") else None


def _items(pairs: Iterable[tuple[Any, Any]]) -> Iterator[Any]:
    for name, value in pairs:
        if not (isinstance(name, str) and isinstance(value, str) and is_secret_option(name)):
            yield from (name, value)


def _function_parts(function: FunctionType) -> Iterator[Any]:
    code = function.__code__
    yield from (function.__defaults__, function.__kwdefaults__)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that is not yet set
            yield from _items([(name, cell.cell_contents)])
    if not _is_own(function.__globals__.get("__name__")):
        yield function.__qualname__
        return
    yield from (code, function.__doc__)  # a tool's docstring is in the prompt
    steps = list(_all_instructions(code))
    used = sorted({x.argval for x in steps if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")} & function.__globals__.keys())
    attributes = sorted({x.argval for x in steps if x.opname in ("LOAD_ATTR", "LOAD_METHOD")})
    for value in _items((name, function.__globals__[name]) for name in used):
        yield value
        if isinstance(value, ModuleType) and _is_own(value.__name__):
            yield from _items((name, vars(value)[name]) for name in attributes if name in vars(value))


def _all_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        yield from _all_instructions(step.argval) if isinstance(step.argval, CodeType) else [step]


def _code_parts(code: CodeType) -> Iterator[Any]:
    yield code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    steps = [step for step in dis.get_instructions(code) if step.opname not in _LAYOUT]
    for step in steps:
        is_jump = step.opcode in dis.hasjrel
        yield step.opname.replace("LOAD_METHOD", "LOAD_ATTR")
        yield sum(other.offset < step.argval for other in steps) if is_jump else step.argval


def _class_parts(kind: type) -> Iterator[Any]:
    yield kind.__name__
    if _is_own(kind.__module__):
        yield from kind.__bases__
        members = vars(kind).items()
        yield from _items((name, x) for name, x in members if not name.startswith("__") or isinstance(x, FunctionType))
