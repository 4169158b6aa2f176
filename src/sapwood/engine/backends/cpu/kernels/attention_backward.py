"""The gradients of tree attention. Scores are computed again, a chunk of keys at a time."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from sapwood.engine.backends.cpu.kernels.attention import (
    BLOCK_ROWS,
    KEYS,
    NO_WINDOW,
    copy_row,
    gather,
    masked,
    mix_values,
    score_keys,
)
from sapwood.engine.backends.cpu.kernels.launch import Kernel, empty
from sapwood.engine.backends.cpu.kernels.tiles import ROWS, WIDTH, fill_panels, multiply_tile
from sapwood.engine.backends.cpu.kernels.vectors import (
    LANES,
    Pointer,
    at_address,
    exp,
    fma,
    helper,
    load,
    scratch,
    store,
    total,
    vector,
)


def attend_backward(
    grad: Tensor, saved: Sequence[Tensor], blocks: Tensor, scale: float, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of query, key and value. `saved` are those three, and then the results of `attend`."""
    query, key = saved[:2]
    (keys, kv_heads, dim), heads = key.shape, query.shape[1]
    grad_query, by_head = empty(query.shape, query.dtype), empty((heads, 2, keys, dim), torch.float32)
    sizes = len(blocks), keys, heads, kv_heads, dim
    _attend_backward(heads, grad_query, by_head, grad, *saved, blocks, *sizes, float(scale), window or NO_WINDOW)
    grad_key, grad_value = reduce(torch.add, by_head.unflatten(0, (kv_heads, -1)).unbind(1)).permute(1, 2, 0, 3)
    return grad_query, torch.empty_like(key).copy_(grad_key), torch.empty_like(key).copy_(grad_value)


@helper
def _add_to_keys(
    grads: Pointer, path: Pointer, weights: Pointer, rows: int, x: Pointer, keys: int, dim: int, padded: int
) -> None:
    """Adds weights [rows, keys].T @ x [rows, dim] to the rows of `grads` on the path."""
    tile = scratch(ROWS * WIDTH)
    for top in range(0, keys, ROWS):
        for left in range(0, dim, WIDTH):
            multiply_tile(tile, WIDTH, True, weights + top, 1, KEYS, keys - top, x + left, padded, rows, x, 0)
            for j in range(min(ROWS, keys - top)):
                for i in range(left, min(left + WIDTH, dim), LANES):
                    place = grads + path[top + j] * dim + i
                    store(place, load(place, dim - i) + load(tile + j * WIDTH + (i - left)), dim - i)


@Kernel
def _attend_backward(
    head: int,
    grad_query: Pointer,
    by_head: Pointer,
    grad: Pointer,
    query: Pointer,
    key: Pointer,
    value: Pointer,
    output: Pointer,
    log_sums: Pointer,
    blocks: Pointer,
    block_count: int,
    key_count: int,
    heads: int,
    kv_heads: int,
    dim: int,
    scale: float,
    window: int,
) -> None:
    """A task is one head of queries. It sums the gradients of keys and values in its own part of `by_head`."""
    padded, kv_head, grad_key = -(-dim // WIDTH) * WIDTH, head * kv_heads // heads, by_head + head * 2 * key_count * dim
    room = BLOCK_ROWS + ROWS
    queries, grads, sums, delta = scratch(room * padded), scratch(room * padded), scratch(room * padded), scratch(room)
    keys, key_panels, value_panels = scratch(KEYS * padded), scratch(KEYS * padded), scratch(KEYS * padded)
    weights, grad_scores = scratch(room * KEYS), scratch(room * KEYS)
    for i in range(2 * key_count * dim):
        grad_key[i] = 0.0
    for number in range(block_count):
        block = blocks + number * 4
        first, rows, depth, path = block[0] * heads + head, block[1], block[2], at_address(block[3])
        for i in range(0, (rows + ROWS) * padded, LANES):
            store(sums + i, vector(0.0))
        for row in range(rows):
            at, dot = (first + row * heads) * dim, vector(0.0)
            copy_row(queries + row * padded, query + at, dim, padded, scale)
            copy_row(grads + row * padded, grad + at, dim, padded, 1.0)
            for i in range(0, dim, LANES):
                dot = fma(load(grads + row * padded + i), load(output + at + i, dim - i), dot)
            delta[row] = total(dot)

        for start in range(max(0, depth - window + 1), depth + rows, KEYS):
            size, skipped = min(KEYS, depth + rows - start), max(0, start - depth)
            gather(keys, value + kv_head * dim, kv_heads * dim, path + start, size, dim, padded)
            fill_panels(value_panels, keys, padded, 1, size, dim)
            gather(keys, key + kv_head * dim, kv_heads * dim, path + start, size, dim, padded)
            fill_panels(key_panels, keys, padded, 1, size, dim)
            for top in range(skipped, rows, ROWS):
                seen = min(size, depth + top + ROWS - start)
                score_keys(weights + top * KEYS, queries + top * padded, rows - top, key_panels, seen, dim, padded)
                score_keys(grad_scores + top * KEYS, grads + top * padded, rows - top, value_panels, seen, dim, padded)
                for row in range(top, min(top + ROWS, rows)):
                    for j in range(0, size, LANES):
                        at = row * KEYS + j
                        weight = exp(load(weights + at) - log_sums[first + row * heads])
                        grad_score = weight * (load(grad_scores + at) - delta[row])
                        store(weights + at, masked(weight, depth + row, window, start + j, 0.0))
                        store(grad_scores + at, masked(grad_score, depth + row, window, start + j, 0.0))
                mix_values(sums + top * padded, grad_scores + top * KEYS, rows - top, keys, seen, padded)
            by_key, by_row, own = skipped * KEYS, skipped * padded, path + start
            grad_value = grad_key + key_count * dim
            _add_to_keys(grad_key, own, grad_scores + by_key, rows - skipped, queries + by_row, size, dim, padded)
            _add_to_keys(grad_value, own, weights + by_key, rows - skipped, grads + by_row, size, dim, padded)

        for row in range(rows):
            for i in range(0, dim, LANES):
                store(grad_query + (first + row * heads) * dim + i, load(sums + row * padded + i) * scale, dim - i)
