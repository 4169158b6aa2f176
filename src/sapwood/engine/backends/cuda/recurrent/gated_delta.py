"""The gated delta rule on a GPU: in chunks for training and prefill, and in place for a decoding step."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from sapwood.engine.backends.cuda.layer_kernels import fused_norm
from sapwood.engine.backends.cuda.recurrent.delta_backward import pair_gradients, scan_backward, vector_gradients
from sapwood.engine.backends.cuda.recurrent.delta_forward import CHUNK, delta_step, scan_chunks, solve_chunks

L2_EPS = 1e-6
VALUE_TILE = 32
"""A state's columns don't mix, so each program takes this many."""
MAX_KEY_DIM = 128
"""Beyond this, a program's tiles would not fit in its registers."""


class CudaDeltaRule:
    """A `GatedDeltaRule` that normalises its queries and keys. A state is [heads, key dim, value dim], in fp32."""

    def __call__(self, inputs: Sequence[Tensor], state: Tensor | None, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        query, key, value, g, beta = _laid_out(inputs)
        segments, _, heads, dim = key.shape
        if state is None:
            state = key.new_zeros(segments, heads, dim, value.shape[3], dtype=torch.float32)
        query, key = _with_length(query, dim**-0.5), _with_length(key, 1.0)
        return _DeltaRule.apply(query, key, value, g, beta, state.contiguous())

    def step(self, inputs: Sequence[Tensor], pool: Tensor, rows: Tensor) -> Tensor:
        """One token for each of these rows of the states `pool`, which are advanced in place."""
        query, key, value, g, beta = _laid_out(inputs)
        output, grid = torch.empty_like(value), (g.numel(), triton.cdiv(value.shape[-1], VALUE_TILE))
        delta_step[grid](query, key, value, g, beta, pool, rows, output, L2_EPS, **_sizes(key, value))
        return output


def _laid_out(inputs: Sequence[Tensor]) -> list[Tensor]:
    """Contiguous, with a query and a key for each value head. Some versions of `transformers` have repeated them."""
    group = inputs[2].shape[-2] // inputs[1].shape[-2]
    repeated = (x[..., None, :].expand(*x.shape[:-1], group, -1).flatten(-3, -2) for x in inputs[:2])
    return [x.contiguous() for x in (*repeated, *inputs[2:])]


def _with_length(x: Tensor, length: float) -> Tensor:
    dim = x.shape[-1]
    return fused_norm(x, x.new_full([dim], length * dim**-0.5, dtype=torch.float32), L2_EPS / dim)


def _sizes(key: Tensor, value: Tensor) -> dict[str, int | None]:
    heads, dim = key.shape[-2:]
    shape = {"HEADS": heads, "KEY_DIM": dim, "VALUE_DIM": value.shape[-1]}
    tiles = {"KEYS": max(16, triton.next_power_of_2(dim)), "VALUES": VALUE_TILE}
    is_half = key.itemsize == 2
    return shape | tiles | {"num_warps": 4 if is_half else 8, "num_stages": 2 if is_half else 1, "maxnreg": 255}


class _DeltaRule(torch.autograd.Function):
    """Only the inputs are saved. Backward scans forward again, for the state at the start of each chunk."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*inputs)
        query, key, value, g, beta, state = inputs
        output, last = torch.empty_like(value), torch.empty_like(state)
        given = query, key, beta, *_solved(query, key, value, g, beta)
        _scan(scan_chunks, given, value, value, state, output, last, None)
        return output, last

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_last: Tensor) -> tuple[Tensor, ...]:
        query, key, value, g, beta, state = ctx.saved_tensors
        grad, (segments, length, heads) = grad.contiguous(), g.shape
        given = query, key, beta, *_solved(query, key, value, g, beta)
        states, grad_states = (
            key.new_empty(segments * heads * triton.cdiv(length, CHUNK.value), *state.shape[2:]) for _ in range(2)
        )
        updates, grad_errors, grad_first = torch.empty_like(value), torch.empty_like(value), torch.empty_like(state)
        _scan(scan_chunks, given, value, value, state, updates, None, states)
        _scan(scan_backward, given, value, grad, grad_last.contiguous(), grad_errors, grad_first, grad_states)
        grad_query, grad_key, grad_value, *of_pairs = map(torch.empty_like, (query, key, value, *given[4:]))
        gates, more = g.new_empty(2, 2, *g.shape, dtype=torch.float32)  # each kernel's part of g's and beta's
        shared, sizes = (*given[:4], updates, grad, grad_errors, *of_pairs), _sizes(key, value)
        pair_gradients[(len(states),)](*shared, *gates, value, grad_value, length, **sizes)
        vector_gradients[(len(states),)](
            *shared, *more, states, grad_states, grad_query, grad_key, length, **sizes | {"num_warps": 8}
        )
        return grad_query, grad_key, grad_value, *(gates + more), grad_first


def _solved(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, ...]:
    segments, length, heads = g.shape
    results = torch.empty_like(g, dtype=torch.float32), *(key.new_empty(*g.shape, CHUNK.value) for _ in range(2))
    grid = (segments * heads * triton.cdiv(length, CHUNK.value),)
    solve_chunks[grid](query, key, g, beta, *results, length, **_sizes(key, value))
    return results


def _scan(kernel: Any, given: Sequence[Tensor], value: Tensor, *others: Tensor | None) -> None:
    segments, length, heads, dim = value.shape
    kernel[(segments * heads, triton.cdiv(dim, VALUE_TILE))](*given, *others, length, **_sizes(given[1], value))
