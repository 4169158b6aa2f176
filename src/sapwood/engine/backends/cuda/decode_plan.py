"""Divides one decoding step's attention into splits: runs of keys that one program of the kernel reads.

Neighbouring rows with a common prefix, such as a group's samples, attend to it together, so it is read once. This is
known as cascade attention. Long runs are cut so that every multiprocessor has work, however few the rows are.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from sapwood.core.records import Ints
from sapwood.engine.tree.prefix_tree import shared_length

MAX_SPLITS = 32
"""The most splits that one row takes part in."""
TARGET_SPLITS = 256
MIN_SPLIT_KEYS = 128
KEY_TILE = 64
"""A split's length is a multiple of this."""
MIN_SHARED_KEYS = 64
"""A shorter prefix costs more as a split of its own than reading it again does."""
SPLIT_FIELDS = 5
"""A split's first row, its number of rows, its first key, the end of its keys, and its place among its rows' splits."""


def max_splits(rows: int) -> int:
    """A bound on the splits of a step. It is the kernel's grid, which a CUDA graph fixes."""
    return min(rows * MAX_SPLITS, TARGET_SPLITS + rows + rows // 2)


def shared_prefixes(paths: Sequence[Ints], max_rows: int) -> Ints:
    """[runs, 3]: the first row, the number of rows and the common length, of each run of rows that shares a prefix.

    A run takes the next row as long as that raises the number of key reads saved.
    """
    runs, first, common = [], 0, 0
    for row, shared in enumerate([*(shared_length(*pair) for pair in pairwise(paths)), 0], 1):
        count = row - first
        joined = min(shared, common) if count > 1 else shared
        if count < max_rows and joined >= MIN_SHARED_KEYS and count * joined > (count - 1) * common:
            common = joined
            continue
        if count > 1:
            runs.append((first, count, common))
        first, common = row, 0
    return np.array(runs, np.int64).reshape(-1, 3)


def plan_splits(lengths: Ints, prefixes: Ints) -> tuple[Ints, Ints]:
    """The splits [splits, SPLIT_FIELDS], longest first, and how many of them each row is in. `lengths` count keys."""
    firsts, counts, shared = prefixes.T
    rows = np.arange(len(lengths))
    size = max(MIN_SPLIT_KEYS, -(-(lengths.sum() - (counts - 1) @ shared) // TARGET_SPLITS))
    size = max(size, -(-lengths.max() // (MAX_SPLITS - 2)))
    own_start, members = np.zeros_like(lengths), np.repeat(firsts, counts) + _places(counts)
    own_start[members] = np.repeat(shared, counts)

    first, count = np.concatenate([firsts, rows]), np.concatenate([counts, np.ones_like(rows)])
    start, stop = np.concatenate([np.zeros_like(shared), own_start]), np.concatenate([shared, lengths])
    earlier, parts = -(-start // size), -(-(stop - start) // size)
    width = -(-(stop - start) // (np.maximum(parts, 1) * KEY_TILE)) * KEY_TILE
    run, place = np.repeat(np.arange(len(parts)), parts), _places(parts)
    begin = start[run] + place * width[run]
    end = np.minimum(begin + width[run], stop[run])
    splits = np.stack([first[run], count[run], begin, end, earlier[run] + place], 1)
    return splits[np.argsort(begin - end, kind="stable")], (earlier + parts)[len(prefixes) :]


def _places(counts: Ints) -> Ints:
    """0 up to each count, concatenated."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
