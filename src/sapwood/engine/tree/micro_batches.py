"""Cuts a batch's prefix tree into micro-batches, each of which starts from the layer states of one path.

A micro-batch is a run of nodes in depth-first order, so all its ancestors outside the run lie on the path to its first
node. Without gradients, the runs go first to last and each leaves the states that the next needs. With gradients they
go last to first, so that a node's descendants have all gone backward before it does. A run's ancestors are then first
computed without a graph, once each. That is the only work that is repeated.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sapwood.core.records import Ints
from sapwood.engine.tree.image_layout import image_spans
from sapwood.engine.tree.prefix_tree import Branch, Tree, build_tree

REPEAT_COST = 0.4
"""A forward pass over a node, as a share of forward and backward."""
PASS_COST = 1 / 16
"""The overhead of one more pass, as a share of a full micro-batch."""
_NONE: Ints = np.empty(0, np.int64)


@dataclass(frozen=True)
class MicroBatch:
    tree: Tree
    """The tokens and branches to compute. A path numbers `ancestors` from 0, and then `nodes`."""
    nodes: Ints
    """Each token's node in the whole batch's tree, ascending."""
    ancestors: Ints = field(default_factory=lambda: _NONE)
    is_repeated: bool = False
    """Whether it runs with no graph, for its states. A later micro-batch trains these nodes."""


@dataclass(frozen=True)
class Schedule:
    paths: Sequence[Ints]
    """For each sequence as given, the node of each of its tokens."""
    order: Sequence[int]
    """The sequences, by their last nodes."""
    forward: Sequence[MicroBatch]
    """The passes to make without gradients."""
    backward: Sequence[MicroBatch]
    """The passes to make with gradients, including the repeated ones."""


def schedule_tree(
    sequences: Sequence[Ints],
    budget: int,
    fits: Callable[[Sequence[Branch]], bool] = lambda branches: True,
    whole_images: bool = False,
) -> Schedule:
    """No micro-batch has more than `budget` nodes. One whose branches fail `fits` takes fewer, down to one.

    With `whole_images` no cut falls within an image, so an image that is over the budget is a micro-batch by itself.
    """
    if not sequences:
        return Schedule([], [], [], [])
    tree = build_tree(sequences)
    images = image_spans(tree.tokens) if whole_images else []
    forward = list(_runs_from_the_end(tree, budget, fits, images))[::-1]
    order = sorted(range(len(sequences)), key=lambda i: tree.paths[i][-1])
    return Schedule(tree.paths, order, forward, list(_backward(tree, forward, budget, whole_images)))


def _around(images: Sequence[tuple[int, int]], cut: int) -> tuple[int, int]:
    """The nearest cuts on either side that are within none of these spans."""
    return next(((start, stop) for start, stop in images if start < cut < stop), (cut, cut))


def _runs_from_the_end(
    tree: Tree, budget: int, fits: Callable[[Sequence[Branch]], bool], images: Sequence[tuple[int, int]]
) -> Iterator[MicroBatch]:
    """Each cut is the one that adds the least work for each node that its micro-batch trains."""
    firsts = np.array([branch.path[branch.start] for branch in tree.branches])
    starts = np.array([branch.start for branch in tree.branches])
    stop, held, max_branches = len(tree.tokens), _NONE, len(firsts)
    while stop:
        last = int(firsts.searchsorted(stop))
        before, after = _around(images, max(stop - budget, int(firsts[max(0, last - max_branches)])))
        earliest = after if after < stop else before
        options = np.r_[earliest, firsts[firsts.searchsorted(earliest, "right") : last]]
        branches: Any = firsts.searchsorted(options, "right") - 1
        repeated = starts[branches] + options - firsts[branches] - held.searchsorted(options)
        best = ((REPEAT_COST * repeated + PASS_COST * budget * (1 + (repeated > 0))) / (stop - options)).argmin()
        run = _run(tree, firsts, int(options[best]), stop)
        if (count := len(run.tree.branches)) > 1 and not fits(run.tree.branches):
            max_branches = count * 3 // 4
            continue
        yield run
        stop, held, max_branches = int(options[best]), run.ancestors, len(firsts)


def _run(tree: Tree, firsts: Ints, start: int, stop: int) -> MicroBatch:
    among = slice(int(firsts.searchsorted(start, "right")) - 1, int(firsts.searchsorted(stop)))
    whole = tree.branches[among]
    ancestors, branches = whole[0].path[: whole[0].path.searchsorted(start)], []
    for branch in whole:
        path = branch.path[: branch.path.searchsorted(stop)]
        rows = np.where(path < start, np.arange(len(path)), path - start + len(ancestors))
        branches.append(Branch(rows, max(branch.start, int(path.searchsorted(start)))))
    own = Tree(tree.tokens[start:stop], branches, sequences=tree.sequences[among])
    return MicroBatch(own, np.arange(start, stop), ancestors)


def _backward(tree: Tree, forward: Sequence[MicroBatch], budget: int, whole_images: bool) -> Iterator[MicroBatch]:
    held = _NONE
    for batch in reversed(forward):
        path, start = batch.ancestors, int(held.searchsorted(batch.nodes[0]))
        tokens = tree.tokens[path]
        images = image_spans(tokens) if whole_images else []
        while start < len(path):
            before, after = _around(images, min(start + budget, len(path)))
            stop = before if before > start else after
            chain = Tree(tokens[start:stop], [Branch(np.arange(stop), start)], sequences=[tokens])
            yield MicroBatch(chain, path[start:stop], path[:start], is_repeated=True)
            start = stop
        yield batch
        held = path
