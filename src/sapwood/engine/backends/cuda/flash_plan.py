"""Lays a tree's branches out as the sequences of variable-length FlashAttention, gathering as few keys as it can.

A branch already is such a sequence: its queries are `path[start:]`, its keys are `path`, and the causal mask is aligned
at the bottom right. But many short replies would each gather a long prompt again. So neighbouring branches may attend
to their common prefix together, as one sequence of a second, unmasked call. This is known as cascade attention.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from sapwood.core.records import Ints
from sapwood.engine.backends.cuda.decode_plan import shared_prefixes
from sapwood.engine.tree.prefix_tree import Branch
from sapwood.engine.tree.tensors import to_device

MERGE_COST = 4
"""Merging the two calls' results for one query costs about as much as gathering this many keys."""

Lengths = tuple[Tensor, Tensor, int, int]
"""As the kernel takes them: the cumulative numbers of queries and of keys, and the most of each in one sequence."""


@dataclass(frozen=True)
class FlashCall:
    """The attention of a run of branches."""

    rows: slice
    keys: Tensor
    """Each branch's own keys, and then any shared prefixes."""
    own_keys: int
    own: Lengths
    shared: Lengths | None
    unshared: Tensor | None
    """[queries]: infinity where a query has no shared prefix, and else 0. The second call gives those one stray key."""


@dataclass(frozen=True)
class FlashPlan:
    branches: Sequence[Branch]
    skipped: Ints
    """For each branch, how many of its first keys are not among its own: they are shared, or outside the window."""
    groups: Ints | None
    """With cascade attention, a number for each branch. Neighbours with the same number share what they skip."""
    cuts: list[int]
    """The branches at which calls begin, and then their count."""

    def calls(self, device: torch.device) -> list[FlashCall]:
        queries = np.array([len(branch.path) - branch.start for branch in self.branches])
        ends, calls = np.r_[0, queries.cumsum()].tolist(), []
        for first, stop in pairwise(self.cuts):
            pairs = list(zip(self.branches[first:stop], self.skipped[first:stop], strict=True))
            own, counts = [branch.path[skipped:] for branch, skipped in pairs], queries[first:stop]
            prefixes, shared, unshared = [], None, None
            if self.groups is not None:
                leaders = np.flatnonzero(np.diff(self.groups[first:stop], prepend=-2))
                prefixes = [pairs[i][0].path[: pairs[i][1] or 1] for i in leaders]
                shared = _lengths(np.add.reduceat(counts, leaders), prefixes, device)
                is_shared = np.repeat(self.skipped[first:stop] > 0, counts)
                unshared = to_device(np.where(is_shared, 0, np.inf).astype(np.float32), device)
            rows, keys = slice(ends[first], ends[stop]), to_device(np.concatenate(own + prefixes), device)
            calls.append(FlashCall(rows, keys, sum(map(len, own)), _lengths(counts, own, device), shared, unshared))
        return calls


def plan_flash(branches: Sequence[Branch], window: int | None, max_keys: int) -> FlashPlan:
    """A call gathers at most `max_keys`, unless one branch has more."""
    starts, lengths = np.array([(branch.start, len(branch.path)) for branch in branches]).T
    if window is not None and window < lengths.max():  # an unmasked call can't apply a window
        skipped = np.maximum(0, starts - window + 1)
        return FlashPlan(branches, skipped, None, _cuts(lengths - skipped, lengths - skipped, max_keys))

    skipped, groups, added = np.zeros_like(starts), np.full(len(starts), -1), lengths.copy()
    for first, count, common in shared_prefixes([branch.path[: branch.start] for branch in branches], len(branches)):
        skipped[first : first + count], groups[first : first + count] = common, first
        added[first + 1 : first + count] -= common
    saved = lengths.sum() - added.sum()
    if saved > (0 if lengths.sum() > max_keys else MERGE_COST * (lengths - starts).sum()):
        return FlashPlan(branches, skipped, groups, _cuts(lengths, added, max_keys))
    return FlashPlan(branches, np.zeros_like(starts), None, _cuts(lengths, lengths, max_keys))


def _cuts(alone: Ints, added: Ints, max_keys: int) -> list[int]:
    """A branch gathers `alone` keys as the first of a call, and `added` after its neighbour."""
    cuts, keys = [0], int(alone[0])
    for number in range(1, len(alone)):
        keys += added[number]
        if keys > max_keys:
            cuts.append(number)
            keys = alone[number]
    return [*cuts, len(alone)]


def _lengths(queries: Ints, keys: Sequence[Ints], device: torch.device) -> Lengths:
    counts = np.array([[0, *queries], [0, *map(len, keys)]])
    of_queries, of_keys = (to_device(row.cumsum(dtype=np.int32), device) for row in counts)
    # Told that each sequence has one query, the kernel takes a decoding path, which lays its results out differently.
    return of_queries, of_keys, max(int(counts[0].max()), 2), int(counts[1].max())
