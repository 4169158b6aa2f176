"""Runs a recurrence over a tree: as batches of unbranched segments, each from the state that its parent ended with."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise

import numpy as np
import torch
from torch import Tensor

from sapwood.core.records import Ints
from sapwood.engine.tree.layer_states import LayerStates
from sapwood.engine.tree.prefix_tree import Branch
from sapwood.engine.tree.tensors import joined, to_device

Recurrence = Callable[[Sequence[Tensor], Tensor | None, Tensor | None], tuple[Tensor, Tensor]]
"""Takes inputs [segments, length, ...], the first states (None at the root) and the segments' lengths (None if equal).
Gives the output [segments, length, ...] and the last states. A shorter segment's inputs are padded with zeros."""
Scan = Callable[[Recurrence, Sequence[Tensor]], Tensor]
"""Applies a recurrence to inputs [nodes, ...], and gives its output [nodes, ...]."""
LayerScan = Callable[[Hashable, Recurrence, Sequence[Tensor]], Tensor]
"""A `Scan` for any layer of one pass."""

SHORT_SEGMENT = 16
"""Segments up to this long go in one batch. Longer ones do if padding at most doubles their length."""
_ROOT, _SAVED = -2, -1


@dataclass(eq=False)
class _Segment:
    first: int
    """Its first node, counted within the pass."""
    length: int
    parent: int | None
    last: int
    """The rows of its parent and of its last node, as in the branches' paths."""


@dataclass(frozen=True)
class _Batch:
    shape: tuple[int, int]
    lengths: Tensor | None
    sources: list[tuple[int, Ints]]
    """Where its first states come from, in order: `_SAVED` and rows to load, or an earlier batch and its segments."""
    ends: Ints
    """The segments whose last states are saved."""
    lasts: Ints


class TreeScan:
    """The `LayerScan` of a tree. It is planned at its first call, so a model with no recurrence pays nothing."""

    def __init__(self, branches: Sequence[Branch], states: LayerStates | None, device: torch.device) -> None:
        self._branches, self._states, self._device = branches, states, device

    def __call__(self, layer: Hashable, recurrence: Recurrence, inputs: Sequence[Tensor]) -> Tensor:
        batches, gather, scatter = self._plan
        if gather is not None:
            inputs = [torch.cat([x, x.new_zeros(1, *x.shape[1:])]).index_select(0, gather) for x in inputs]
        pieces = zip(
            *(x.split([rows * length for rows, length in (x.shape for x in batches)]) for x in inputs), strict=True
        )
        # A frozen layer must stay out of backward with saved states too, or FSDP's ranks would gather different layers.
        inputs_need_grad = any(x.requires_grad for x in inputs)
        outputs, finals = [], list[Tensor]()
        for batch, flat in zip(batches, pieces, strict=True):
            starts = [self._start(layer, finals, *source) for source in batch.sources]
            starts = starts if inputs_need_grad else [x.detach() for x in starts]
            given = [x.unflatten(0, batch.shape) for x in flat]
            output, final = recurrence(given, joined(starts) if starts else None, batch.lengths)
            outputs.append(output.flatten(0, 1))
            finals.append(final)
        output = joined(outputs) if scatter is None else joined(outputs).index_select(0, scatter)
        for batch, final in zip(batches, finals, strict=True):
            if self._states and len(batch.ends):
                states = final if len(batch.ends) == len(final) else self._take(final, batch.ends)
                output = self._states.save(layer, batch.lasts[batch.ends], states, output)
        return output

    def _start(self, layer: Hashable, finals: Sequence[Tensor], origin: int, rows: Ints) -> Tensor:
        return self._states.load(layer, rows) if self._states and origin == _SAVED else self._take(finals[origin], rows)

    def _take(self, states: Tensor, places: Ints) -> Tensor:
        return states.index_select(0, to_device(places, self._device))

    @cached_property
    def _plan(self) -> tuple[list[_Batch], Tensor | None, Tensor | None]:
        """The batches, the node in each of their cells, and each node's cell. None where those are the same order."""
        ends = self._states.ends if self._states else np.empty(0, np.int64)
        segments = list(_segments(self._branches, ends))
        nodes, batches, cells = segments[-1].first + segments[-1].length, list[_Batch](), []
        places: dict[int | None, tuple[int, int]] = {None: (_ROOT, 0)}
        for members in _batched(segments):
            members.sort(key=lambda segment: (places.get(segment.parent, (_SAVED, 0))[0], segment.first))
            origins = [places.get(segment.parent) or (_SAVED, segment.parent) for segment in members]
            runs = groupby(origins, key=lambda origin: origin[0])
            sources = [(origin, np.array([row for _, row in run])) for origin, run in runs if origin != _ROOT]
            firsts, lengths, lasts = np.array([(x.first, x.length, x.last) for x in members]).T
            steps = np.arange(lengths.max())
            cells.append(np.where(steps < lengths[:, None], firsts[:, None] + steps, nodes).ravel())
            uneven = to_device(lengths.copy(), self._device) if lengths.min() < len(steps) else None
            places |= {segment.last: (len(batches), place) for place, segment in enumerate(members)}
            saved = np.flatnonzero(np.isin(lasts, ends))
            batches.append(_Batch((len(members), len(steps)), uneven, sources, saved, lasts))
        if np.array_equal(gather := np.concatenate(cells), np.arange(nodes)):
            return batches, None, None
        return batches, to_device(gather, self._device), to_device(gather.argsort()[:nodes], self._device)


def _segments(branches: Sequence[Branch], ends: Ints) -> Iterator[_Segment]:
    """Cuts the branches after each node that another branch starts from, or whose state is saved."""
    cuts = np.array([*ends, *(branch.path[branch.start - 1] for branch in branches if branch.start)], np.int64)
    first = 0
    for branch in branches:
        path, own = branch.path, branch.path[branch.start : -1]
        inner = branch.start + 1 + np.flatnonzero(np.isin(own, cuts)) if len(own) else ()
        for start, stop in pairwise([branch.start, *inner, len(path)]):
            yield _Segment(first, stop - start, int(path[start - 1]) if start else None, int(path[stop - 1]))
            first += stop - start


def _batched(segments: Sequence[_Segment]) -> Iterator[list[_Segment]]:
    """Segments of like length that can run together. A parent's batch comes before its children's."""
    level_after: dict[int | None, int] = {None: 0}
    levels: dict[int, list[_Segment]] = defaultdict(list)
    for segment in segments:
        level = level_after.get(segment.parent, 1)
        levels[level].append(segment)
        level_after[segment.last] = level + 1
    for level in sorted(levels):
        members: list[_Segment] = []
        for segment in sorted(levels[level], key=lambda segment: -segment.length):
            is_decoding = segment.length == 1 and not torch.is_grad_enabled()  # a single step has a faster kernel
            if members and members[0].length > (1 if is_decoding else max(SHORT_SEGMENT, 2 * segment.length)):
                yield members
                members = []
            members.append(segment)
        yield members


def chunk_size(x: Tensor, usual: int) -> int:
    """torch's own scans pad x [segments, length, ...] to whole chunks, so short segments get short ones on a CPU."""
    return min(usual, x.shape[1]) if x.is_cpu else usual
