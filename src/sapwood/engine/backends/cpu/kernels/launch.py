"""Launches kernels, one at a time or as a recorded `Graph`."""

import ctypes
import struct
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from math import prod
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from sapwood.engine.backends.cpu.kernels.compiling import compile_function, compile_kernel
from sapwood.engine.backends.cpu.kernels.threads import Threads
from sapwood.engine.backends.cpu.kernels.vectors import BF16, BF16_PAIR, Pointer, instruction

TASK_ELEMENTS = 2**13
"""Elementwise work is cut into tasks of about this size."""
LARGE_ELEMENTS = 2**16
PAIRS = torch.int32
"""The dtype of a tensor whose elements are each two bf16 values."""
_ELEMENTS = {torch.float32: types.float32, torch.bfloat16: BF16, PAIRS: BF16_PAIR, torch.int64: types.int64}
_TYPES = {int: types.int64, float: types.float64} | {x: types.CPointer(own) for x, own in _ELEMENTS.items()}
NULL = {dtype: torch.empty(0, dtype=dtype, device="cpu") for dtype in _ELEMENTS}
"""Null pointers, for a kernel's optional arguments."""
_YIELD, _THREADS, _JOINED, _LAUNCHES = range(4)
_FUNCTION, _WORDS, _TASKS, _TAKEN, _DONE, _ARGUMENTS = range(6)
"""The threads are given a run of 8-byte words: the first fields, then these for each launch, and then a 0."""
_HEADER = struct.Struct("q" * _LAUNCHES)
_SCHED_YIELD = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value
_SPINS = 2000
"""After this many looks at a counter, a waiting thread offers its core to others."""


class Kernel:
    """Wraps a function that does one task, given its number and the launch's arguments, with tensors as pointers.

    It is compiled when it is first launched with each combination of dtypes. Nothing checks its bounds.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._compiled: dict[tuple[Any, ...], tuple[Any, struct.Struct]] = {}

    def __call__(self, tasks: int, *given: Any) -> None:
        kinds = tuple([getattr(x, "dtype", None) or type(x) for x in given])
        entry, layout = self._compiled.get(kinds) or self._compiled.setdefault(kinds, self._compile(kinds))
        values = [x if type(x) is int or type(x) is float else x.data_ptr() for x in given]
        launch = layout.pack(entry.address, _ARGUMENTS + len(given), tasks, 0, 0, *values)
        if _thread.graph:
            _thread.graph.add(launch, given)
        else:
            _run(launch, tasks)

    def _compile(self, kinds: Sequence[Any]) -> tuple[Any, struct.Struct]:
        layout = struct.Struct("q" * _ARGUMENTS + "".join("d" if kind is float else "q" for kind in kinds))
        return compile_kernel(self._function, [_TYPES[kind] for kind in kinds]), layout


def row_tasks(rows: int, width: int) -> tuple[int, int]:
    """For elementwise work: the number of tasks, and the rows in each."""
    each = max(1, TASK_ELEMENTS // width)
    return -(-rows // each), each


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """For a kernel's result."""
    if _thread.graph:
        return _thread.graph.empty(shape, dtype)
    if (count := prod(shape)) < LARGE_ELEMENTS:
        return torch.empty(shape, dtype=dtype)
    # glibc doesn't give a freed block to an aligned request of the same size, as torch's are, so the heap would grow by
    # each layer's temporaries. A plain request, aligned here, does get it.
    memory = np.empty(count * dtype.itemsize + 64, np.uint8)
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=-memory.ctypes.data % 64).resize_(*shape)


class Graph:
    """Launches on fixed addresses that are replayed in one call, with no Python between them, as in a CUDA graph."""

    def __init__(self) -> None:
        self._launches = bytearray()
        self._held: list[Tensor] = []
        self._buffers: dict[int, Any] = {}
        self._free: defaultdict[int, list[Any]] = defaultdict(list)

    def add(self, launch: bytes, given: Sequence[Any]) -> None:
        self._launches += launch
        self._held += [x for x in given if isinstance(x, Tensor) and x.data_ptr() not in self._buffers]

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A result that nothing refers to any more gives up its buffer, so that all layers work in the same few."""
        free = self._free[size := prod(shape) * dtype.itemsize]
        buffer = free.pop() if free else torch.empty(size, dtype=torch.uint8).numpy()
        weakref.finalize(lease := np.asarray(buffer.data), free.append, buffer)
        self._buffers[buffer.ctypes.data] = buffer
        return torch.from_numpy(lease).view(dtype).view(*shape)

    def replay(self) -> None:
        _run(bytes(self._launches), torch.get_num_threads())


@contextmanager
def capturing(graph: Graph | None) -> Iterator[None]:
    """Kernels are added to the graph, and not run. torch's operations may meanwhile make only views and constants."""
    outer, _thread.graph = _thread.graph, graph
    try:
        yield
    finally:
        _thread.graph = outer


class _Thread(threading.local):
    graph: Graph | None = None


_thread = _Thread()


def _run(launches: bytes, tasks: int) -> None:
    threads, work = _runtime()
    count = threads.count() if tasks > 1 else 1
    words = ctypes.create_string_buffer(_HEADER.pack(_SCHED_YIELD, count, 0) + launches + bytes(8))
    threads.run(work.address, words, count > 1)


@cache
def _runtime() -> tuple[Threads, Any]:
    return Threads(), compile_function(_work, types.CPointer(types.int64))


@instruction(types.int64)
def _increment(builder: Any, counter: Any) -> Any:
    """Returns the counter's earlier value."""
    return builder.atomic_rmw("add", counter, counter.type.pointee(1), "acq_rel")


@instruction(types.int64)
def _count(builder: Any, counter: Any) -> Any:
    return builder.load_atomic(counter, "acquire", 8)


@instruction(types.none)
def _call(builder: Any, address: Any, *given: Any) -> None:
    builder.call(builder.inttoptr(address, ir.FunctionType(ir.VoidType(), [x.type for x in given]).as_pointer()), given)


def _work(words: Pointer) -> None:
    """Every thread runs this. Each takes the next task as it finishes one, so a slow core holds up one task at most."""
    launch = words + _LAUNCHES
    if _increment(words + _JOINED) >= words[_THREADS]:
        return
    while launch[_FUNCTION]:
        task, spins = _increment(launch + _TAKEN), 0
        while task < launch[_TASKS]:
            _call(launch[_FUNCTION], task, launch + _ARGUMENTS)
            _increment(launch + _DONE)
            task = _increment(launch + _TAKEN)
        following = launch + launch[_WORDS]
        while following[_FUNCTION] and _count(launch + _DONE) < launch[_TASKS]:
            spins += 1
            if spins > _SPINS:
                _call(words[_YIELD])
        launch = following
