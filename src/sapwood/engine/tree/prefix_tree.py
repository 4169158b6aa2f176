"""The prefix tree of a batch of token sequences, and how to divide it among ranks.

Sorted sequences are the tree's leaves in depth-first order, so each adds nodes only past what it shares with the one
before. No pointers are needed: a sequence is its path of node numbers.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sapwood.core.records import Ints


@dataclass(frozen=True)
class Branch:
    """The index ranges of causal attention: the queries are `path[start:]`, and the keys `path`, from the root.

    An index is a node of this pass or, where the pass has `LayerStates`, a row of what those return.
    """

    path: Ints
    start: int


@dataclass(frozen=True)
class Tree:
    """The nodes of one forward pass."""

    tokens: Ints
    """[nodes], depth first."""
    branches: list[Branch]
    """The branches cover each node exactly once, in order."""
    paths: Sequence[Ints] = ()
    """For each sequence as given, the node of each of its tokens."""
    sequences: Sequence[Sequence[int] | Ints] = ()
    """For each branch, tokens that start with those of its path. Images among its ancestors can shift its positions."""


def shared_length(first: Ints, second: Ints) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _depth_first(sequences: Sequence[Ints]) -> tuple[list[int], list[int]]:
    """The sequences' depth-first order, and the length of the prefix that each shares with its predecessor."""
    order = sorted(range(len(sequences)), key=lambda i: sequences[i].astype(">u8").tobytes())
    shared = [shared_length(sequences[order[n - 1]], sequences[i]) if n else 0 for n, i in enumerate(order)]
    return order, shared


def build_tree(sequences: Sequence[Ints]) -> Tree:
    path = np.empty(0, np.int64)
    paths = [path] * len(sequences)
    tokens, branches, owners, nodes = [], [], [], 0
    for i, shared in zip(*_depth_first(sequences), strict=True):
        new = sequences[i][shared:]
        paths[i] = path = np.concatenate([path[:shared], np.arange(nodes, nodes + len(new))])
        if len(new):
            tokens.append(new)
            branches.append(Branch(path, shared))
            owners.append(sequences[i])
            nodes += len(new)
    return Tree(np.concatenate(tokens), branches, paths, owners)


def balance_by_subtree(sequences: Sequence[Ints], count: int) -> list[list[int]]:
    """Indices of the sequences, as `count` runs of neighbouring leaves whose largest tree is as small as can be."""
    order, shared = _depth_first(sequences)

    def runs(limit: int) -> list[list[int]]:
        found: list[list[int]] = []
        nodes = 0
        for i, common in zip(order, shared, strict=True):
            nodes += len(sequences[i]) - common
            if not found or nodes > limit:
                found.append([])
                nodes = len(sequences[i])
            found[-1].append(i)
        return found

    limits = range(max(map(len, sequences), default=0), sum(map(len, sequences)) + 1)
    best = runs(limits[bisect_left(limits, True, key=lambda limit: len(runs(limit)) <= count)])
    return best + [[] for _ in range(count - len(best))]
