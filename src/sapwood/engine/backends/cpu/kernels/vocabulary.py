"""Log-probs and sampling over rows of fp32 logits, each of which is read from memory once."""

import math

import torch
from torch import Tensor

from sapwood.engine.backends.cpu.kernels.launch import TASK_ELEMENTS, Kernel, empty
from sapwood.engine.backends.cpu.kernels.vectors import (
    LANES,
    Pointer,
    Vector,
    exp,
    first_or,
    helper,
    largest,
    load,
    maximum,
    store,
    total,
    vector,
)

RUN = 256
"""Runs of this many terms are summed in fp32, and their sums in fp64."""


def log_softmax(logits: Tensor) -> Tensor:
    """Of contiguous logits [rows, columns]."""
    _log_softmax(len(logits), result := empty(logits.shape, logits.dtype), logits, logits.shape[1])
    return result


def exponentials(logprobs: Tensor, dtype: torch.dtype) -> Tensor:
    result = empty(logprobs.shape, dtype)
    _exponentials(-(-logprobs.numel() // TASK_ELEMENTS), result, logprobs, logprobs.numel())
    return result


def inverse_cdf(logprobs: Tensor, uniform: Tensor) -> Tensor:
    """[rows, 1]: the first column where a row's cumulative probability passes its `uniform`, or else the width."""
    drawn = torch.empty(len(logprobs), 1, dtype=torch.int64)
    _inverse_cdf(len(logprobs), drawn, logprobs, uniform.contiguous(), logprobs.shape[1])
    return drawn


@helper
def _logits(row: Pointer, count: int) -> Vector:
    return first_or(count, load(row, count), -math.inf)


@helper
def _mass(row: Pointer, count: int, offset: float) -> float:
    """The sum of exp(x - offset) over `count` entries."""
    mass = 0.0
    for start in range(0, count, RUN):
        sums = vector(0.0)
        for i in range(start, min(start + RUN, count), LANES):
            sums = sums + exp(_logits(row + i, count - i) - offset)
        mass += total(sums)
    return mass


@Kernel
def _log_softmax(task: int, result: Pointer, logits: Pointer, width: int) -> None:
    row, best = logits + task * width, vector(-math.inf)
    for i in range(0, width, LANES):
        best = maximum(_logits(row + i, width - i), best)
    highest = float(largest(best))
    log_mass = math.log(_mass(row, width, highest))
    for i in range(0, width, LANES):
        store(result + task * width + i, load(row + i, width - i) - highest - log_mass, width - i)


@Kernel
def _exponentials(task: int, result: Pointer, logprobs: Pointer, size: int) -> None:
    for i in range(task * TASK_ELEMENTS, min((task + 1) * TASK_ELEMENTS, size), LANES):
        store(result + i, exp(load(logprobs + i, size - i)), size - i)


@Kernel
def _inverse_cdf(task: int, drawn: Pointer, logprobs: Pointer, uniform: Pointer, width: int) -> None:
    row, column = logprobs + task * width, 0
    remaining = uniform[task] * _mass(row, width, 0.0)
    for step in RUN, 1:
        while column < width:
            mass = _mass(row + column, min(step, width - column), 0.0)
            if mass > remaining:
                break
            remaining, column = remaining - mass, column + step
    drawn[task] = min(column, width) if uniform[task] < 1 else width  # a number just under 1 rounds to 1 in fp32
