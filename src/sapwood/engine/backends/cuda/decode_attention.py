"""Attention for one new token in each row, in Triton. It reads the KV cache in place, through a table of slots.

One program takes a split (see `decode_plan`) and a key head. The query heads of that key head, from all the split's
rows, form one tile. A second kernel merges each row's splits by their log-sum-exp.
"""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from sapwood.core.records import Ints
from sapwood.engine.backends.cuda.decode_plan import MAX_SPLITS, SPLIT_FIELDS, max_splits
from sapwood.engine.backends.generic.attention import AttentionSpec
from sapwood.engine.tree.layer_states import KVCache

QUERY_TILE = 32
KEY_TILE_BYTES = 2**14
"""With two stages of keys and values this large, several programs share a multiprocessor. More stages are slower."""
_ROW_FIELDS = 7


def rows_per_split(group: int) -> int:
    """How many rows fit in a query tile, when `group` query heads share each key head."""
    return max(1, QUERY_TILE // group)


@dataclass(frozen=True)
class DecodeStep:
    """A step's inputs on the device. Each is [rows], and a view of one buffer, so that a step makes one upload."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    """Where each row's key and value go. It is -1 in a padding row."""
    table_rows: Tensor
    split_counts: Tensor
    state_rows: Tensor
    """The rows of the state cache that recurrent layers advance in place."""
    rope_positions: Tensor
    """With M-RoPE these are below `positions` after an image."""
    splits: Tensor
    """[max_splits(rows), SPLIT_FIELDS], flattened."""

    @staticmethod
    def buffer(rows: int, fields: Ints, splits: Ints) -> Ints:
        """Lays out `fields` [up to 7, real rows], in the order above, and the splits, padded to `rows`."""
        packed = np.zeros(_ROW_FIELDS * _aligned(rows) + SPLIT_FIELDS * max_splits(rows), np.int64)
        columns = packed[: _ROW_FIELDS * _aligned(rows)].reshape(_ROW_FIELDS, -1)
        columns[2] = -1
        columns[: len(fields), : fields.shape[1]] = fields
        packed[columns.size : columns.size + splits.size] = splits.ravel()
        return packed

    @classmethod
    def view(cls, buffer: Tensor, rows: int) -> "DecodeStep":
        size = _ROW_FIELDS * _aligned(rows)
        return cls(*buffer[:size].view(_ROW_FIELDS, -1)[:, :rows], buffer[size:])  # type: ignore[call-arg]


def _aligned(rows: int) -> int:
    """Triton compiles a kernel again for a pointer that is not aligned to 16 bytes."""
    return rows + rows % 2


@dataclass(frozen=True)
class DecodeStates:
    """The `KeyStates` of a decoding step. The cache's pools must exist."""

    cache: KVCache
    slots: Tensor

    def extend(self, layer: Hashable, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.cache.pools[layer, "key"], self.cache.pools[layer, "value"]
        sizes = key[0].numel(), value[0].numel()
        width = triton.next_power_of_2(max(sizes))
        write_cache[(len(key),)](key.contiguous(), value.contiguous(), keys, values, self.slots, *sizes, width)
        return keys, values


def decode_attend(
    query: Tensor, keys: Tensor, values: Tensor, spec: AttentionSpec, step: DecodeStep, table: Tensor
) -> Tensor:
    """query [rows, heads, dim]; keys and values [slots, kv_heads, dim]; table [any, positions], of int32 slots."""
    (rows, heads, key_dim), (_, kv_heads, value_dim) = query.shape, values.shape
    key_width, value_width = (max(16, triton.next_power_of_2(dim)) for dim in (key_dim, value_dim))
    partial = query.new_empty(rows, heads, MAX_SPLITS, value_dim, dtype=torch.float32)
    log_sums = query.new_empty(rows, heads, MAX_SPLITS, dtype=torch.float32)
    attend_splits[(kv_heads, max_splits(rows))](
        *(query.contiguous(), keys, values, table, step.table_rows, step.positions, step.splits, partial, log_sums),
        *(spec.scale, table.shape[1]),
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        KEY_WIDTH=key_width,
        VALUE_WIDTH=value_width,
        QUERIES=max(QUERY_TILE, triton.next_power_of_2(heads // kv_heads)),
        KEYS=max(16, min(64, KEY_TILE_BYTES // (max(key_width, value_width) * keys.itemsize**2 // 2))),
        WINDOW=spec.window,
        SOFTCAP=spec.softcap,
        SPLITS=MAX_SPLITS,
        num_warps=4 if keys.itemsize == 2 else 8,
        num_stages=2 if keys.itemsize == 2 else 1,
        maxnreg=None if keys.itemsize == 2 else 255,  # or in fp32, heads of 256 would spill
    )
    output = query.new_empty(rows, heads, value_dim)
    merge_splits[(rows * heads,)](
        partial, log_sums, step.split_counts, spec.sinks, output, heads, value_dim, value_width, MAX_SPLITS, num_warps=2
    )
    return output


@triton.jit
def write_cache(
    key: tl.tensor,
    value: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, at = tl.program_id(0), tl.arange(0, WIDTH)
    slot = tl.load(slots + row)
    if slot >= 0:
        in_key, in_value = at < KEY_SIZE, at < VALUE_SIZE
        tl.store(keys + slot * KEY_SIZE + at, tl.load(key + row * KEY_SIZE + at, in_key), in_key)
        tl.store(values + slot * VALUE_SIZE + at, tl.load(value + row * VALUE_SIZE + at, in_value), in_value)


@triton.jit
def attend_splits(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    table_rows: tl.tensor,
    positions: tl.tensor,
    splits: tl.tensor,
    partial: tl.tensor,
    log_sums: tl.tensor,
    scale: tl.tensor,
    table_width: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    kv_head, split = tl.program_id(0), splits + tl.program_id(1) * 5
    count = tl.load(split + 1).to(tl.int32)
    if count > 0:
        first, start, stop = tl.load(split), tl.load(split + 2).to(tl.int32), tl.load(split + 3).to(tl.int32)
        path = table + tl.load(table_rows + first) * table_width
        tile, key_at, value_at = tl.arange(0, QUERIES), tl.arange(0, KEY_WIDTH), tl.arange(0, VALUE_WIDTH)
        row, is_live = first + tile // GROUP, tile < count * GROUP
        head = (row * KV_HEADS + kv_head) * GROUP + tile % GROUP
        in_key, in_value = (key_at < KEY_DIM)[None], (value_at < VALUE_DIM)[None]
        q = tl.load(query + head[:, None] * KEY_DIM + key_at[None], is_live[:, None] & in_key, 0.0)
        if WINDOW is not None:
            oldest = tl.load(positions + row, is_live, 2**30).to(tl.int32) - WINDOW + 1
            start = tl.maximum(start, tl.min(oldest, 0))

        best = tl.full([QUERIES], -1e30, tl.float32)  # finite, so that a row that sees no key here gets no NaN
        total = tl.zeros([QUERIES], tl.float32)
        mixed = tl.zeros([QUERIES, VALUE_WIDTH], tl.float32)
        for begin in range(start, stop, KEYS):
            depth = begin + tl.arange(0, KEYS)
            exists = depth < stop
            cell = (tl.load(path + depth, exists, 0).to(tl.int64) * KV_HEADS + kv_head)[:, None]
            k = tl.load(keys + cell * KEY_DIM + key_at[None], exists[:, None] & in_key, 0.0)
            v = tl.load(values + cell * VALUE_DIM + value_at[None], exists[:, None] & in_value, 0.0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
            if SOFTCAP is not None:
                scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)  # tanh
            scores = tl.where(exists[None], scores, -float("inf"))
            if WINDOW is not None:
                scores = tl.where(depth[None] >= oldest[:, None], scores, -float("inf"))
            higher = tl.maximum(best, tl.max(scores, 1))
            weights, decay = tl.exp(scores - higher[:, None]), tl.exp(best - higher)
            best, total = higher, total * decay + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")

        place, total = head * SPLITS + tl.load(split + 4), tl.maximum(total, 1e-30)
        tl.store(log_sums + place, best + tl.log(total), is_live)
        target = partial + place[:, None] * VALUE_DIM + value_at[None]
        tl.store(target, mixed / total[:, None], is_live[:, None] & in_value)


@triton.jit
def merge_splits(
    partial: tl.tensor,
    log_sums: tl.tensor,
    split_counts: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    head, split, at = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS), tl.arange(0, WIDTH)
    place, exists = head * SPLITS + split, split < tl.load(split_counts + head // HEADS)
    log_sum = tl.load(log_sums + place, exists, -1e30)
    best = tl.max(log_sum, 0)
    weights = tl.exp(log_sum - best)
    total = tl.sum(weights, 0)
    if sinks is not None:
        total += tl.exp(tl.minimum(tl.load(sinks + head % HEADS).to(tl.float32) - best, 80.0))
    parts = tl.load(partial + place[:, None] * DIM + at[None], exists[:, None] & (at < DIM)[None], 0.0)
    tl.store(output + head * DIM + at, tl.sum(parts * weights[:, None], 0) / total, at < DIM)
