"""`ActivationReuse`: keeps the sampler's matmul results, so that an update of the same weights can skip them.

The trainer's forward pass then does only the cheap work between them, which builds the graph for backward.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from sapwood.engine.backends.cpu.cpu_linear import CpuDense, Projector
from sapwood.engine.model.linear import AdaptedLinear
from sapwood.engine.tree.prefix_tree import Tree

_ROOT = -1
_DENSE = CpuDense()


class ActivationReuse:
    """Matmul results for one weight version. They take no more memory than the activations of one training pass."""

    def __init__(self, max_nodes: int) -> None:
        self.max_nodes = max_nodes
        """Set to 0 by `close`, after which nothing is recorded."""
        self._rows: dict[tuple[int, int], int] = {}
        """Each recorded node's row, by its parent's row and its token."""
        self._count = 0
        self._results: dict[AdaptedLinear, list[Tensor]] = {}

    def recorder(self, runs: Sequence[tuple[Sequence[int], int]], bound: int) -> Projector | None:
        """A projector that records a pass over each (tokens, start) in `runs`. The batch may reach `bound` nodes."""
        if max(bound, self._count + sum(len(tokens) - start for tokens, start in runs)) > self.max_nodes:
            self.close()
            return None
        for tokens, start in runs:
            row = _ROOT
            for depth, token in enumerate(tokens):
                if depth >= start:
                    self._rows.setdefault((row, token), self._count)
                    self._count += 1
                if (row, token) not in self._rows:  # it was cached by a pass that wasn't recorded
                    self.close()
                    return None
                row = self._rows[row, token]

        def record(linear: AdaptedLinear, x: Tensor) -> Tensor:
            self._results.setdefault(linear, []).append(result := _DENSE(linear, x))
            return result

        return record

    def replayer(self, tree: Tree) -> Projector | None:
        """A projector that replays one training pass, if every node was recorded. It frees each result on use."""
        rows: list[int | None] = []
        for branch in tree.branches:
            row = rows[branch.path[branch.start - 1]] if branch.start else _ROOT
            for token in tree.tokens[branch.path[branch.start :]].tolist():
                rows.append(row := None if row is None else self._rows.get((row, token)))
        results, count = self._results, self._count
        self.close()
        if None in rows or any(sum(map(len, parts)) != count for parts in results.values()):  # as after a failed pass
            return None
        at = torch.tensor(rows)
        return lambda layer, x: _DENSE.with_gradient(layer, x, known=torch.cat(results.pop(layer)).index_select(0, at))

    def close(self) -> None:
        self.max_nodes, self._rows, self._results = 0, {}, {}
