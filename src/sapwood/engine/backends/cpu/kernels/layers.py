"""A layer's work on each row: RMSNorm, RoPE, the SwiGLU gate, and copies to and from a cache.

Tensors are contiguous and of one dtype, and arithmetic is in fp32.
"""

import math

import torch
from torch import Tensor

from sapwood.engine.backends.cpu.kernels.launch import NULL, TASK_ELEMENTS, Kernel, empty, row_tasks
from sapwood.engine.backends.cpu.kernels.vectors import (
    LANES,
    Pointer,
    exp,
    fma,
    is_given,
    load,
    store,
    total,
    vector,
)


def rms_norm(x: Tensor, weight: Tensor, eps: float, grad: Tensor | None = None) -> Tensor:
    """Over the last dimension. Given the `grad` of that result, it returns that of `x`."""
    rows, result = x.numel() // len(weight), empty(x.shape, x.dtype)
    tasks, each = row_tasks(rows, len(weight))
    _rms_norm(tasks, result, x, weight, NULL[x.dtype] if grad is None else grad, rows, each, len(weight), float(eps))
    return result


@Kernel
def _rms_norm(
    task: int, result: Pointer, x: Pointer, weight: Pointer, grad: Pointer, rows: int, each: int, dim: int, eps: float
) -> None:
    for at in range(task * each * dim, min((task + 1) * each, rows) * dim, dim):
        squares, dots = vector(0.0), vector(0.0)
        for i in range(0, dim, LANES):
            own = load(x + at + i, dim - i)
            squares = fma(own, own, squares)
            if is_given(grad):
                dots = fma(own, load(grad + at + i, dim - i) * load(weight + i, dim - i), dots)
        scale = 1 / math.sqrt(total(squares) / dim + eps)
        projection = total(dots) * scale * scale / dim
        for i in range(0, dim, LANES):
            own, gain = load(x + at + i, dim - i), load(weight + i, dim - i)
            own = (
                (load(grad + at + i, dim - i) * gain - own * projection) * scale
                if is_given(grad)
                else own * scale * gain
            )
            store(result + at + i, own, dim - i)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: float = 1.0) -> Tensor:
    """RoPE on x [nodes, heads, dim], by the second halves of `cos` and `sin`. A `direction` of -1 turns it back."""
    (nodes, heads, dim), result = x.shape, empty(x.shape, x.dtype)
    tasks, each = row_tasks(nodes, heads * dim)
    _rotate(tasks, result, x, cos, sin, direction, nodes, each, heads, dim // 2)
    return result


@Kernel
def _rotate(
    task: int,
    result: Pointer,
    x: Pointer,
    cos: Pointer,
    sin: Pointer,
    direction: float,
    nodes: int,
    each: int,
    heads: int,
    half: int,
) -> None:
    for node in range(task * each, min((task + 1) * each, nodes)):
        for i in range(0, half, LANES):
            angle, count = (2 * node + 1) * half + i, half - i
            cosine, sine = load(cos + angle, count), load(sin + angle, count) * direction
            for at in range(2 * half * node * heads + i, 2 * half * (node + 1) * heads, 2 * half):
                first, second = load(x + at, count), load(x + at + half, count)
                store(result + at, first * cosine - second * sine, count)
                store(result + at + half, second * cosine + first * sine, count)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up"""
    result, null = empty(gate.shape, gate.dtype), NULL[gate.dtype]
    _swiglu(-(-gate.numel() // TASK_ELEMENTS), result, null, gate, up, null, gate.numel())
    return result


def swiglu_backward(gate: Tensor, up: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    grad_gate, grad_up = empty(gate.shape, gate.dtype), empty(up.shape, up.dtype)
    _swiglu(-(-gate.numel() // TASK_ELEMENTS), grad_gate, grad_up, gate, up, grad, gate.numel())
    return grad_gate, grad_up


@Kernel
def _swiglu(task: int, result: Pointer, grad_up: Pointer, gate: Pointer, up: Pointer, grad: Pointer, size: int) -> None:
    for i in range(task * TASK_ELEMENTS, min((task + 1) * TASK_ELEMENTS, size), LANES):
        x, factor = load(gate + i, size - i), load(up + i, size - i)
        sigmoid = 1.0 / (1.0 + exp(0.0 - x))
        if is_given(grad):
            own = load(grad + i, size - i) * sigmoid
            store(grad_up + i, own * x, size - i)
            store(result + i, own * factor * (1.0 + x * (1.0 - sigmoid)), size - i)
        else:
            store(result + i, x * sigmoid * factor, size - i)


def write_rows(pool: Tensor, slots: Tensor, rows: Tensor) -> None:
    """pool[slots] = rows. The pool may be some columns of a wider one."""
    tasks, each = row_tasks(len(slots), width := rows.numel() // len(slots))
    _copy_rows(tasks, pool, slots, pool.stride(0), rows, NULL[torch.int64], width, len(slots), each, width)


def read_rows(pool: Tensor, slots: Tensor) -> Tensor:
    """pool[slots], for a pool [slots, width] that may be some columns of a wider one."""
    tasks, each = row_tasks(len(slots), width := pool.shape[1])
    rows = empty((len(slots), width), pool.dtype)
    _copy_rows(tasks, rows, NULL[torch.int64], width, pool, slots, pool.stride(0), len(slots), each, width)
    return rows


@Kernel
def _copy_rows(
    task: int,
    target: Pointer,
    target_slots: Pointer,
    target_row: int,
    source: Pointer,
    source_slots: Pointer,
    source_row: int,
    rows: int,
    each: int,
    width: int,
) -> None:
    for row in range(task * each, min((task + 1) * each, rows)):
        to = target + (target_slots[row] if is_given(target_slots) else row) * target_row
        own = source + (source_slots[row] if is_given(source_slots) else row) * source_row
        for i in range(0, width, LANES):
            store(to + i, load(own + i, width - i), width - i)
