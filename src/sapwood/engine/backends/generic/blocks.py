"""Which keys each query of a tree may see, as blocks. A block gathers only its own nodes' ancestors, so no mask over
the whole tree is ever built.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from sapwood.core.records import Ints
from sapwood.engine.tree.prefix_tree import Branch, shared_length

MAX_QUERIES = 128
BLOCK_OVERHEAD = {"cpu": 1_500}
"""What one more block costs, in query-key pairs. On any other device a launch is far dearer than the arithmetic."""
ACCELERATOR_BLOCK_OVERHEAD = 1_000_000
GATHER_COST = 4
"""What gathering a key costs, in queries that attend to it."""
MAX_PADDING = 1.5
"""Lanes are given up if padding would multiply their keys by more than this."""
KEPT_BIAS = 2**17
"""A bias of more entries is made again in each layer. Keeping them would take memory quadratic in a prompt's length."""

_Lane = list[tuple[Branch, int]]
"""Neighbours, each with the length of path that it shares with the one before, whose columns it reuses."""


@dataclass
class Block:
    """One call of a kernel. Its lanes have equally many queries, which follow each other in `rows`."""

    rows: slice
    keys: Tensor
    """[lanes, keys], numbered as in the branches' paths."""
    key_depths: Tensor
    query_depths: Tensor
    visible: Tensor
    """[lanes, queries, keys]: the key is the query's own or an ancestor's."""
    _biases: dict[tuple[int | None, int], Tensor] = field(default_factory=dict, init=False)

    def bias(self, window: int | None, repeats: int, dtype: torch.dtype) -> Tensor:
        """[lanes, 1, queries * repeats, keys], to add to the scores: 0 where the key is seen, else minus infinity."""
        if (window, repeats) in self._biases:
            return self._biases[window, repeats]
        seen = self.visible
        if window is not None:
            seen = seen & (self.key_depths[:, None] > self.query_depths[..., None] - window)
        bias = torch.where(seen, 0.0, -torch.inf).to(dtype)[:, None, :, None].expand(-1, -1, -1, repeats, -1)
        bias = bias.flatten(2, 3)
        if bias.numel() <= KEPT_BIAS:
            self._biases[window, repeats] = bias
        return bias


def plan_blocks(branches: Sequence[Branch], device: torch.device) -> list[Block]:
    """Covers the branches' nodes in order."""
    cut = list(_cut(branches))
    members = [(cut[0], 0), *((branch, shared_length(last.path, branch.path)) for last, branch in pairwise(cut))]
    is_decoding = device.type == "cpu" and all(len(branch.path) - branch.start == 1 for branch in cut)
    stacks = _stacked(members) if is_decoding else None
    blocks: list[Block] = []
    for lanes in stacks or ([lane] for lane in _joined(members, device)):
        blocks.append(_block(lanes, blocks[-1].rows.stop if blocks else 0, device))
    return blocks


def _cut(branches: Sequence[Branch]) -> Iterator[Branch]:
    for branch in branches:
        for start in range(branch.start, len(branch.path), MAX_QUERIES):
            yield Branch(branch.path[: start + MAX_QUERIES], start)


def _cost(queries: int, keys: int) -> int:
    return (queries + GATHER_COST) * keys


def _joined(members: _Lane, device: torch.device) -> Iterator[_Lane]:
    """Neighbours join one lane while that is cheaper than keeping them apart."""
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


def _stacked(members: _Lane) -> list[list[_Lane]] | None:
    """For single queries: lanes of the cheapest width, padded into one block, and any left over in another."""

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


def _block(lanes: Sequence[_Lane], first_row: int, device: torch.device) -> Block:
    queries, width = sum(len(branch.path) - branch.start for branch, _ in lanes[0]), max(map(_key_count, lanes))
    keys = np.full((len(lanes), width), lanes[0][0][0].path[0])  # padding is a real key, so it is never NaN
    key_depths, query_depths = np.zeros_like(keys), np.empty((len(lanes), queries), np.int64)
    visible = np.zeros((len(lanes), queries, width), bool)
    for number, lane in enumerate(lanes):
        columns: Ints = np.empty(0, np.int64)
        row = used = 0
        for branch, common in lane:
            depths, shared = np.arange(len(branch.path)), common if row else 0
            columns = np.concatenate([columns[:shared], depths[shared:] - shared + used])
            keys[number, columns], key_depths[number, columns] = branch.path, depths
            own = depths[branch.start :]
            query_depths[number, row : row + len(own)] = own
            visible[number, row : row + len(own)][:, columns] = depths <= own[:, None]
            row, used = row + len(own), used + len(depths) - shared
    arrays = (torch.from_numpy(array).to(device) for array in (keys, key_depths, query_depths, visible))
    return Block(slice(first_row, first_row + query_depths.size), *arrays)
