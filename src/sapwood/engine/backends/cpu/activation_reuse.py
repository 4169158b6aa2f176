"""`ActivationReuse`: keeps the sampler's matmul results, so that an update of the same weights can skip them.

The trainer's forward pass then does only the cheap work between them, which builds the graph for backward.
"""

import logging
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from sapwood.core.records import Ints
from sapwood.engine.backends.cpu.cpu_linear import CpuDense
from sapwood.engine.backends.cpu.kernels.layers import read_rows, write_rows
from sapwood.engine.backends.cpu.layer_ops import Projector
from sapwood.engine.model.linear import AdaptedLinear
from sapwood.engine.tree.prefix_tree import Tree
from sapwood.system.memory import available_bytes

log = logging.getLogger(__name__)

CHECKED_BRANCHES, CHECKED_EVERY = 4, 128
"""The trainer computes some nodes itself, so that `logprob_gap` still compares it with the sampler: the last node of
this many branches, which nearly always predicts a sampled token, and one in so many of all."""
GROWTH, LEAST_FREE_BYTES = 64, 2**30
"""Free memory is looked at each time that this many more rows are used, and this much of it is left alone."""
_ROOT, _ABSENT = -1, -2


class ActivationReuse:
    """A row of results for each node, from one weight version at a time. Memory is taken only as rows are written."""

    def __init__(self, layers: Sequence[AdaptedLinear], dtype: torch.dtype, max_bytes: int) -> None:
        stops = [0, *accumulate(layer.out_features for layer in layers)]
        self._row_bytes, self._rows_used = stops[-1] * dtype.itemsize, 0
        self.max_bytes, self.max_nodes = max_bytes, max_bytes // self._row_bytes
        try:  # numpy asks for huge pages
            pool = torch.from_numpy(np.empty((max(1, self.max_nodes), self._row_bytes), np.uint8)).view(dtype)
        except MemoryError:
            log.warning("The system refused %.1f GB for the sampler's activations, so none are kept.", max_bytes / 1e9)
            pool, self.max_nodes = torch.empty(0, stops[-1]), 0
        self._pools = {layer: pool[:, start:stop] for layer, start, stop in zip(layers, stops, stops[1:], strict=False)}
        self.start(None)

    def start(self, key: Hashable) -> None:
        """Forgets all nodes. `key` is that of the weights to record."""
        self.key, self._is_open = key, True
        self._rows: dict[tuple[int, int], int] = {}
        """Each recorded node's row, by its parent's row and its token."""
        self._slot_rows: dict[int, int] = {}

    @contextmanager
    def recording(self, tree: Tree) -> Iterator[list[int] | None]:
        """The rows for a sampler's pass, whose paths are cache slots. None once a pass hasn't fitted, or has failed."""
        rows = self._assign(tree) if self._is_open else None
        self._is_open = rows is not None
        try:
            yield rows
        except BaseException:
            self.start(None)
            raise

    def _assign(self, tree: Tree) -> list[int] | None:
        firsts = {int(branch.path[branch.start]): branch for branch in tree.branches}
        slots = np.concatenate([branch.path[branch.start :] for branch in tree.branches]).tolist()
        parents = (int(branch.path[branch.start - 1]) for branch in tree.branches if branch.start)
        if not self._has_room(len(self._rows) + len(slots)) or set(parents).difference(self._slot_rows, slots):
            return None  # in the second case, a prefix was cached before recording began
        rows, row = [], _ROOT
        for slot, token in zip(slots, tree.tokens.tolist(), strict=True):
            if branch := firsts.get(slot):
                row = self._slot_rows[int(branch.path[branch.start - 1])] if branch.start else _ROOT
            self._slot_rows[slot] = row = self._rows.setdefault((row, token), len(self._rows))
            rows.append(row)
        return rows

    def _has_room(self, rows: int) -> bool:
        """Memory that was spare when the run began may have gone since, as to another run that began with it."""
        if self._rows_used < rows <= self.max_nodes:
            if available_bytes() < (rows + GROWTH - self._rows_used) * self._row_bytes + LEAST_FREE_BYTES:
                log.warning("Memory is nearly full, so no more activations are kept. This may change the rounding.")
                self.max_nodes = self._rows_used
            self._rows_used = rows + GROWTH
        return rows <= self.max_nodes

    def recorder(self, rows: Tensor) -> Projector:
        def record(
            op: CpuDense, layers: Sequence[AdaptedLinear], x: Tensor, residual: Tensor | None
        ) -> Sequence[Tensor]:
            results = op.project(layers, x, residual)
            for layer, result in zip(layers, results, strict=True):
                write_rows(self._pools[layer], rows, result)
            return results

        return record

    def rows_to_reuse(self, tree: Tree) -> Ints:
        """Each node's row, or -1 where the trainer computes it: it wasn't recorded, or it is one of those checked."""
        found: list[int] = []
        for branch, tokens in zip(tree.branches, tree.sequences, strict=False):  # a tree may have no sequences
            row, path = _ROOT, []
            for token in np.asarray(tokens[: len(branch.path)]).tolist():
                path.append(row := self._rows.get((row, token), _ABSENT))
            found += path[branch.start :]
        rows = np.maximum(found or [_ABSENT] * len(tree.tokens), -1)
        ends = np.cumsum([len(branch.path) - branch.start for branch in tree.branches]) - 1
        rows[ends[:: -(-len(ends) // CHECKED_BRANCHES)]] = rows[::CHECKED_EVERY] = -1
        return rows

    def replayer(self, tree: Tree) -> Projector | None:
        """A projector for a trainer's pass, if it can reuse anything."""
        if (found := self.rows_to_reuse(tree)).max() < 0:
            return None
        rows, computed = torch.from_numpy(found.clip(0)), torch.from_numpy(np.flatnonzero(found < 0))

        def replay(
            op: CpuDense, layers: Sequence[AdaptedLinear], x: Tensor, residual: Tensor | None
        ) -> Sequence[Tensor]:
            with torch.no_grad():
                fresh = op.project(layers, x[computed], None if residual is None else residual[computed])
            known = [read_rows(self._pools[layer], rows) for layer in layers]
            for result, own in zip(known, fresh, strict=True):
                write_rows(result, computed, own)
            return op.project(layers, x, residual, known=known)

        return replay
