"""Flash attention over a prefix tree. It reads keys and values where they lie, through each branch's path.

One kernel serves decoding, prefill and training, and takes a path in the same chunks whichever queries it is given.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sapwood.engine.backends.cpu.kernels.launch import NULL, Kernel, empty
from sapwood.engine.backends.cpu.kernels.tiles import ROWS, WIDTH, fill_panels, multiply_tile
from sapwood.engine.backends.cpu.kernels.vectors import (
    LANES,
    Pointer,
    Vector,
    at_address,
    exp,
    first_or,
    helper,
    is_given,
    largest,
    load,
    maximum,
    prefetch,
    scratch,
    store,
    total,
    vector,
)
from sapwood.engine.tree.prefix_tree import Branch

KEYS = 64
"""The keys in a chunk."""
BLOCK_ROWS = 96
"""A block has about this many queries, counting each head that the task takes."""
NO_WINDOW = 2**30
_LOWEST = -1e30
"""Where a running maximum starts. With -inf, a chunk that is all masked would give NaN."""


def plan_queries(branches: Sequence[Branch], size: int) -> Tensor:
    """[blocks, 4]: the first node of up to `size` queries, their number, its depth and the address of their path.

    It is valid while the branches are alive.
    """
    blocks, node = [], 0
    for branch in branches:
        assert branch.path.dtype == np.int64 and branch.path.flags.c_contiguous
        for depth in range(branch.start, len(branch.path), size):
            blocks.append((node, count := min(size, len(branch.path) - depth), depth, branch.path.ctypes.data))
            node += count
    return torch.from_numpy(np.array(blocks, np.int64))


def attend(
    query: Tensor, key: Tensor, value: Tensor, blocks: Tensor, scale: float, window: int | None, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """query [nodes, heads, dim]; key and value [keys, kv_heads, dim], all contiguous; fp32 sinks [heads].

    Returns the output [nodes, heads, dim] and the log-sum-exp of the scores [nodes, heads].
    """
    output, log_sums = empty(query.shape, query.dtype), empty(query.shape[:2], torch.float32)
    given = query, key, value, NULL[torch.float32] if sinks is None else sinks, blocks, query.shape[1], *key.shape[1:]
    _attend(len(blocks) * key.shape[1], output, log_sums, *given, float(scale), window or NO_WINDOW)
    return output, log_sums


@helper
def copy_row(target: Pointer, source: Pointer, dim: int, padded: int, scale: float) -> None:
    for i in range(0, padded, LANES):
        store(target + i, load(source + i, dim - i) * scale)


@helper
def gather(target: Pointer, source: Pointer, source_row: int, path: Pointer, keys: int, dim: int, padded: int) -> None:
    for j in range(keys):
        copy_row(target + j * padded, source + path[j] * source_row, dim, padded, 1.0)


@helper
def _prefetch(key: Pointer, value: Pointer, row: int, path: Pointer, keys: int, dim: int) -> None:
    for j in range(keys):
        for i in range(path[j] * row, path[j] * row + dim, LANES):
            prefetch(key + i)
            prefetch(value + i)


@helper
def masked(scores: Vector, depth: int, window: int, first_key: int, hidden: float) -> Vector:
    """Hides the keys after a query at this depth, and those before its window."""
    return first_or(depth - window + 1 - first_key, hidden, first_or(depth + 1 - first_key, scores, hidden))


@helper
def score_keys(result: Pointer, x: Pointer, rows: int, panels: Pointer, keys: int, dim: int, padded: int) -> None:
    for j in range(0, keys, WIDTH):
        multiply_tile(result + j, KEYS, True, x, padded, 1, rows, panels + j * dim, WIDTH, dim, panels, 0)


@helper
def mix_values(result: Pointer, weights: Pointer, rows: int, values: Pointer, keys: int, padded: int) -> None:
    for i in range(0, padded, WIDTH):
        multiply_tile(result + i, padded, False, weights, KEYS, 1, rows, values + i, padded, keys, values, 0)


@Kernel
def _attend(
    task: int,
    output: Pointer,
    log_sums: Pointer,
    query: Pointer,
    key: Pointer,
    value: Pointer,
    sinks: Pointer,
    blocks: Pointer,
    heads: int,
    kv_heads: int,
    dim: int,
    scale: float,
    window: int,
) -> None:
    """A task is a block's queries, in all the heads that share one head of keys."""
    block, kv_head, group = blocks + task // kv_heads * 4, task % kv_heads, heads // kv_heads
    node, count, depth, path = block[0], block[1], block[2], at_address(block[3])
    rows, padded = count * group, -(-dim // WIDTH) * WIDTH
    queries, sums = scratch(rows * padded), scratch((rows + ROWS) * padded)
    keys, values, panels = scratch(KEYS * padded), scratch(KEYS * padded), scratch(KEYS * padded)
    scores, highest, totals = scratch(ROWS * KEYS), scratch(rows), scratch(rows * LANES)
    for i in range(0, (rows + ROWS) * padded, LANES):
        store(sums + i, vector(0.0))
    for row in range(rows):
        head = kv_head * group + row % group
        copy_row(queries + row * padded, query + ((node + row // group) * heads + head) * dim, dim, padded, scale)
        highest[row] = sinks[head] if is_given(sinks) else _LOWEST
        store(totals + row * LANES, first_or(1 if is_given(sinks) else 0, 1.0, 0.0))

    for start in range(max(0, depth - window + 1) // KEYS * KEYS, depth + count, KEYS):
        size = min(KEYS, depth + count - start)
        _prefetch(key + kv_head * dim, value + kv_head * dim, kv_heads * dim, path + start, size, dim)
        gather(keys, key + kv_head * dim, kv_heads * dim, path + start, size, dim, padded)
        gather(values, value + kv_head * dim, kv_heads * dim, path + start, size, dim, padded)
        fill_panels(panels, keys, padded, 1, size, dim)
        for top in range(max(0, start - depth) * group // ROWS * ROWS, rows, ROWS):
            height = min(ROWS, rows - top)
            seen = min(size, depth + (top + height - 1) // group + 1 - start)
            score_keys(scores, queries + top * padded, height, panels, seen, dim, padded)
            for row in range(top, top + height):
                own, best = scores + (row - top) * KEYS, vector(highest[row])
                if start + KEYS > depth or depth + count - window > start:
                    for j in range(0, seen, LANES):
                        store(own + j, masked(load(own + j), depth + row // group, window, start + j, -math.inf))
                for j in range(0, seen, LANES):
                    best = maximum(load(own + j), best)
                higher = largest(best)
                decay, highest[row] = exp(vector(highest[row] - higher)), higher
                summed = load(totals + row * LANES) * decay
                for j in range(0, seen, LANES):
                    weights = exp(load(own + j) - higher)
                    store(own + j, weights)
                    summed = summed + weights
                store(totals + row * LANES, summed)
                for i in range(row * padded, (row + 1) * padded, LANES):
                    store(sums + i, load(sums + i) * decay)
            mix_values(sums + top * padded, scores, height, values, seen, padded)

    for row in range(rows):
        at, divisor = (node + row // group) * heads + kv_head * group + row % group, total(load(totals + row * LANES))
        log_sums[at] = highest[row] + math.log(divisor)
        for i in range(0, dim, LANES):
            store(output + at * dim + i, load(sums + row * padded + i) / divisor, dim - i)
