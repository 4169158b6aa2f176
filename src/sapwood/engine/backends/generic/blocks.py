"""Splits a tree's attention into blocks, each with its own mask. A block gathers only its nodes' ancestors, so no mask
over the whole tree is ever built.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from sapwood.core.records import Ints
from sapwood.engine.tree.prefix_tree import Branch, shared_length
from sapwood.engine.tree.tensors import to_device

MAX_QUERIES = 128
MAX_KEYS = 2048
"""A longer prefix is attended to in parts, so that no temporary tensor grows with a sequence's length."""
BLOCK_OVERHEAD = {"cpu": 1_500}
"""The cost of one more block, in query-key pairs. Off the CPU, a kernel launch costs far more than the arithmetic."""
ACCELERATOR_BLOCK_OVERHEAD = 1_000_000
GATHER_COST = 4
"""The cost of gathering one key, as a number of queries attending to it."""
MAX_PADDING = 1.5
"""Lanes are not batched into one block if padding would multiply their keys by more than this."""
KEPT_BIAS = 2**17
"""A larger bias is rebuilt in each layer. Caching those would take memory quadratic in the prompt's length."""

_Lane = list[tuple[Branch, int]]
"""One batch row of a block: adjacent branches, each with the prefix length whose keys it shares with the previous."""


@dataclass
class Block:
    """One attention kernel call. Each lane (batch row) has the same number of queries, consecutive in `rows`."""

    rows: slice
    least_depth: int
    keys: Tensor
    """[lanes, keys], numbered as in the branches' paths."""
    key_depths: Tensor
    query_depths: Tensor
    visible: Tensor
    """[lanes, queries, last keys]: True where the key belongs to the query's node or to an ancestor. The keys before
    those are the start of every query's path, so a long prefix takes no room here."""
    _biases: dict[tuple[int | None, int], Tensor] = field(default_factory=dict, init=False)
    _windows: dict[int, "Block"] = field(default_factory=dict, init=False)

    def within(self, window: int | None) -> "Block":
        """The block without the first keys, if those are outside every query's window."""
        if window is None or (skipped := min(self._prefix, self.least_depth - window + 1)) <= 0:
            return self
        if window not in self._windows:
            self._windows[window] = self._with_keys(slice(skipped, None), self.visible)
        return self._windows[window]

    @cached_property
    def parts(self) -> list["Block"]:
        """Blocks with the same queries that divide the keys. Every query sees all of each but the last."""
        starts = range(0, self._prefix + 1, MAX_KEYS)
        unmasked = [self._with_keys(slice(*bounds), self.visible[..., :0]) for bounds in pairwise(starts)]
        return [*unmasked, self._with_keys(slice(starts[-1], None), self.visible)]

    def _with_keys(self, columns: slice, visible: Tensor) -> "Block":
        keys, depths = self.keys[:, columns], self.key_depths[:, columns]
        return Block(self.rows, self.least_depth, keys, depths, self.query_depths, visible)

    @property
    def _prefix(self) -> int:
        return self.keys.shape[1] - self.visible.shape[2]

    def bias(self, window: int | None, repeats: int, dtype: torch.dtype) -> Tensor | None:
        """[lanes, 1, queries * repeats, keys], to add to the scores: 0 where the key is visible, else -inf."""
        if window is None and not self.visible.shape[2]:
            return None
        if (window, repeats) in self._biases:
            return self._biases[window, repeats]
        bias = self.visible.new_zeros(*self.visible.shape[:2], repeats, self.keys.shape[1], dtype=dtype)
        bias[..., self._prefix :].masked_fill_(~self.visible[:, :, None], -torch.inf)
        if window is not None:
            is_old = self.key_depths[:, None] <= self.query_depths[..., None] - window
            bias.masked_fill_(is_old[:, :, None], -torch.inf)
        bias = bias.flatten(1, 2)[:, None]
        if bias.numel() <= KEPT_BIAS:
            self._biases[window, repeats] = bias
        return bias


def plan_blocks(branches: Sequence[Branch], device: torch.device, ahead: Ints | None = None) -> list[Block]:
    """Blocks that cover the branches' nodes, in order. Each node also sees as many of the next as `ahead` says."""
    if ahead is None:
        ahead = np.zeros(sum(len(branch.path) - branch.start for branch in branches), np.int64)
    chunks = list(_chunk_branches(branches, ahead))
    members = [(chunks[0], 0), *((branch, shared_length(last.path, branch.path)) for last, branch in pairwise(chunks))]
    is_decoding = device.type == "cpu" and all(len(branch.path) - branch.start == 1 for branch in chunks)
    stacks = _batch_decode_lanes(members) if is_decoding else None
    blocks: list[Block] = []
    for lanes in stacks or ([lane] for lane in _merge_into_lanes(members, device)):
        blocks.append(_block(lanes, blocks[-1].rows.stop if blocks else 0, ahead, device))
    return blocks


def _chunk_branches(branches: Sequence[Branch], ahead: Ints) -> Iterator[Branch]:
    """A chunk goes on to the last node that its queries see."""
    nodes = 0
    for branch in branches:
        start = branch.start
        while count := min(MAX_QUERIES, len(branch.path) - start):
            count += int(ahead[nodes + count - 1])
            yield Branch(branch.path[: start + count], start)
            start, nodes = start + count, nodes + count


def _cost(queries: int, keys: int) -> int:
    return (queries + GATHER_COST) * keys


def _merge_into_lanes(members: _Lane, device: torch.device) -> Iterator[_Lane]:
    """Merges adjacent branches into one lane while that costs less than separate blocks."""
    overhead = BLOCK_OVERHEAD.get(device.type, ACCELERATOR_BLOCK_OVERHEAD)
    start = queries = keys = 0
    for number, (branch, shared) in enumerate(members):
        count, length = len(branch.path) - branch.start, len(branch.path)
        apart = _cost(queries, keys) + _cost(count, length) + overhead
        if queries and (queries + count > MAX_QUERIES or _cost(queries + count, keys + length - shared) > apart):
            yield members[start:number]
            start, queries, keys, shared = number, 0, 0, 0
        queries, keys = queries + count, keys + length - shared
    yield members[start:]


def _batch_decode_lanes(members: _Lane) -> list[list[_Lane]] | None:
    """For one query per branch: lanes of the cheapest width, padded into one block, and any remainder in another."""

    def keys_at(width: int) -> list[int]:
        return [_key_count(members[i : i + width]) for i in range(0, len(members), width)]

    keys = {2**power: keys_at(2**power) for power in range(min(len(members), MAX_QUERIES).bit_length())}
    width = min(keys, key=lambda width: len(keys[width]) * _cost(width, max(keys[width])))
    if len(keys[width]) * max(keys[width]) > MAX_PADDING * sum(keys[width]):
        return None
    lanes, whole = [members[i : i + width] for i in range(0, len(members), width)], len(members) // width
    return [stack for stack in (lanes[:whole], lanes[whole:]) if stack]


def _key_count(lane: _Lane) -> int:
    return sum(len(branch.path) - shared for branch, shared in lane) + lane[0][1]


def _block(lanes: Sequence[_Lane], first_row: int, ahead: Ints, device: torch.device) -> Block:
    queries, width = sum(len(branch.path) - branch.start for branch, _ in lanes[0]), max(map(_key_count, lanes))
    keys = np.full((len(lanes), width), lanes[0][0][0].path[0])  # padding is a real key, so it is never NaN
    key_depths, query_depths = np.zeros_like(keys), np.empty((len(lanes), queries), np.int64)
    starts = [branch.start for lane in lanes for branch, _ in lane]
    prefix = min([*starts, *(common for lane in lanes for _, common in lane[1:])])
    visible = np.zeros((len(lanes), queries, width - prefix), bool)
    for number, lane in enumerate(lanes):
        columns: Ints = np.empty(0, np.int64)
        row = used = 0
        for branch, common in lane:
            depths, shared = np.arange(len(branch.path)), common if row else 0
            columns = np.concatenate([columns[:shared], depths[shared:] - shared + used])
            keys[number, columns], key_depths[number, columns] = branch.path, depths
            own = depths[branch.start :]
            query_depths[number, row : row + len(own)] = own
            last_seen = own + ahead[first_row + number * queries + row :][: len(own)]
            visible[number, row : row + len(own)][:, columns[prefix:] - prefix] = depths[prefix:] <= last_seen[:, None]
            row, used = row + len(own), used + len(depths) - shared
    tensors = (to_device(array, device) for array in (keys, key_depths, query_depths, visible))
    return Block(slice(first_row, first_row + query_depths.size), int(query_depths.min()), *tensors)
