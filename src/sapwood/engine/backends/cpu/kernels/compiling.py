"""Compiles kernels for this processor, through numba's cache on disk."""

import hashlib
import logging
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from pickle import UnpicklingError
from types import FunctionType
from typing import Any

from numba import cfunc, config, types
from numba.core.codegen import get_host_cpu_features

from sapwood.engine.backends.cpu.kernels.vectors import OPTIONS, helper

log = logging.getLogger(__name__)

FEATURES = frozenset((get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(","))
"""Such as `+avx2`."""
_kernel: Any = None


def compile_function(function: Callable[..., None], *argument_types: Any, **constants: Any) -> Any:
    """A C function, whose `address` is valid while it is alive. `constants` replace some of its globals."""
    own = FunctionType(function.__code__, function.__globals__ | constants)
    # numba notices an edit only to the function's own file, and processes that add to one name can mix up its files.
    identity = _sources(), argument_types, [value.__qualname__ for value in constants.values()]
    own.__qualname__ = f"{function.__name__}_{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"
    try:
        return cfunc(types.none(*argument_types), cache=True, **OPTIONS)(own)
    except (RuntimeError, OSError, EOFError, UnpicklingError):
        _warn_of_no_cache()
        return cfunc(types.none(*argument_types), **OPTIONS)(own)


def compile_kernel(function: Callable[..., None], argument_types: list[Any]) -> Any:
    """A C function of a task's number, and of the address of the other arguments, which take 8 bytes each."""
    return compile_function(_entry, types.int64, types.CPointer(types.Tuple(argument_types)), _kernel=helper(function))


def _entry(task: int, arguments: Any) -> None:
    _kernel(task, *arguments[0])


@cache
def _warn_of_no_cache() -> None:
    log.warning(
        "The cache of compiled kernels is damaged or can't be written, so each start takes some seconds more. "
        "Set NUMBA_CACHE_DIR to an empty folder."
    )


@cache
def _sources() -> str:
    sources = sorted(file.read_bytes() for file in files(__package__).iterdir() if file.name.endswith(".py"))
    return hashlib.sha256(repr([sorted(FEATURES), sources]).encode()).hexdigest()
