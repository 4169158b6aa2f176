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
KEPT_BIAS = 2**17
"""A larger bias is rebuilt in each layer. Caching those would take memory quadratic in the prompt's length."""

_Run = list[tuple[Branch, int]]
"""A block's adjacent branches, each with the prefix length whose keys it shares with the previous."""


@dataclass
class Block:
    """One attention kernel call, for the consecutive nodes in `rows`. Its tensors start with a batch dimension of 1."""

    rows: slice
    least_depth: int
    keys: Tensor
    """[1, keys], numbered as in the branches' paths."""
    key_depths: Tensor
    query_depths: Tensor
    visible: Tensor
    """[1, queries, last keys]: True where the key belongs to the query's node or to an ancestor. The keys before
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
        """[1, 1, queries * repeats, keys], to add to the scores: 0 where the key is visible, else -inf."""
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
    blocks: list[Block] = []
    for run in _merge_into_runs(members, device):
        blocks.append(_block(run, blocks[-1].rows.stop if blocks else 0, ahead, device))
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


def _merge_into_runs(members: _Run, device: torch.device) -> Iterator[_Run]:
    """Merges adjacent branches into one block while that costs less than separate blocks."""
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


def _block(run: _Run, first_row: int, ahead: Ints, device: torch.device) -> Block:
    queries = sum(len(branch.path) - branch.start for branch, _ in run)
    width = sum(len(branch.path) - shared for branch, shared in run) + run[0][1]
    keys, key_depths, query_depths = (np.empty(size, np.int64) for size in (width, width, queries))
    prefix = min([*(branch.start for branch, _ in run), *(common for _, common in run[1:])])
    visible = np.zeros((queries, width - prefix), bool)
    columns: Ints = np.empty(0, np.int64)
    row = used = 0
    for branch, common in run:
        depths, shared = np.arange(len(branch.path)), common if row else 0
        columns = np.concatenate([columns[:shared], depths[shared:] - shared + used])
        keys[columns], key_depths[columns] = branch.path, depths
        own = depths[branch.start :]
        query_depths[row : row + len(own)] = own
        last_seen = own + ahead[first_row + row :][: len(own)]
        visible[row : row + len(own)][:, columns[prefix:] - prefix] = depths[prefix:] <= last_seen[:, None]
        row, used = row + len(own), used + len(depths) - shared
    tensors = (to_device(array[None], device) for array in (keys, key_depths, query_depths, visible))
    return Block(slice(first_row, first_row + queries), int(query_depths.min()), *tensors)
