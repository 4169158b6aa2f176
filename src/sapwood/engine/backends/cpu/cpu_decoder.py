"""`CpuDecoder`: decodes a Llama-like model by replaying a graph of kernels, and records results for the next update."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from sapwood.engine.backends.cpu.activation_reuse import ActivationReuse
from sapwood.engine.backends.cpu.kernels.launch import Graph, capturing
from sapwood.engine.backends.cpu.kernels.layers import write_rows
from sapwood.engine.backends.cpu.kernels.tiles import ROWS
from sapwood.engine.backends.cpu.matmul_dispatch import takes_kernel
from sapwood.engine.backends.generic.recurrent.scan import TreeScan
from sapwood.engine.backends.generic.tree_backend import TreePass
from sapwood.engine.backends.generic.tree_decoder import HIDDEN, TreeDecoder
from sapwood.engine.backends.llama_forward import layer_inputs, run_layers
from sapwood.engine.sampler.request import Request
from sapwood.engine.tree.layer_states import KVCache
from sapwood.engine.tree.prefix_tree import Tree

if TYPE_CHECKING:
    from sapwood.engine.backends.cpu.cpu_backend import CpuBackend


class CpuDecoder(TreeDecoder):
    backend: "CpuBackend"

    def __init__(self, backend: "CpuBackend") -> None:
        self._steps: dict[Hashable, _Step] = {}
        """One for each weight version that is being sampled."""
        super().__init__(backend)

    def before_moving(self) -> None:
        self._steps.clear()

    def release(self, request: Request) -> None:
        super().release(request)
        if not any(other.weights.key == request.weights.key for other in self._leases):
            self._steps.pop(request.weights.key, None)  # a graph keeps its weights alive

    def fill(self, tree: Tree, owners: Sequence[Request], state_rows: Mapping[int, int]) -> None:
        reuse = self.backend.reuse
        with reuse.recording(tree) if reuse else nullcontext() as rows:
            reuse = reuse if rows else None
            if self._is_step(tree, owners):
                self._step(tree, reuse).run(tree, rows)
            else:
                with self.backend.ops.redirected(reuse.recorder(torch.tensor(rows)) if reuse else None):
                    super().fill(tree, owners, state_rows)

    def _is_step(self, tree: Tree, owners: Sequence[Request]) -> bool:
        """Whether the pass is one text token for each branch, after an earlier pass has made the cache's tensors."""
        if len(tree.tokens) > len(tree.branches) or any(owner.images for owner in owners):
            return False
        return HIDDEN in self.cache.pools and takes_kernel(len(tree.tokens), self.model.dtype)

    def _step(self, tree: Tree, reuse: ActivationReuse | None) -> "_Step":
        self.cache.grow(self.before_moving)
        step = self._steps.get(key := self.model.weights.key)
        if not (step and step.reuse is reuse and len(tree.tokens) <= step.size <= _with_padding(len(tree.tokens))):
            step = self._steps[key] = _Step(self.backend, self.cache, tree, reuse)
        return step


def _with_padding(rows: int) -> int:
    """A few more rows cost less than capturing again each time that a reply ends."""
    return rows if rows < ROWS // 2 else -(-rows // ROWS) * ROWS


class _Step:
    """A graph of all the layers, for as many rows as `tree` has. Capturing costs what one plain pass does."""

    def __init__(self, backend: "CpuBackend", cache: KVCache, tree: Tree, reuse: ActivationReuse | None) -> None:
        self._decoder, self._pools = backend.model.decoder, cache.pools
        self.size, self.reuse = len(tree.tokens), reuse
        self._slots, self._rows = (torch.empty(self.size, dtype=torch.int64) for _ in range(2))
        self._inputs, self._attention = self._embed(tree), backend.attention(tree.branches)
        tree_pass = TreePass(self._attention, TreeScan(tree.branches, None, backend.model.device), self)
        self._graph = Graph()
        with capturing(self._graph), backend.ops.redirected(reuse.recorder(self._rows) if reuse else None):
            self._write(HIDDEN, run_layers(self._decoder, backend.ops, *self._inputs, tree_pass))

    def _embed(self, tree: Tree) -> tuple[Tensor, Tensor, Tensor]:
        positions = torch.tensor([[branch.start for branch in tree.branches]])
        hidden = self._decoder.embed_tokens(torch.from_numpy(tree.tokens))
        return layer_inputs(self._decoder, hidden, positions)

    def extend(self, layer: Hashable, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return self._write((layer, "key"), key), self._write((layer, "value"), value)

    def _write(self, name: Hashable, rows: Tensor) -> Tensor:
        write_rows(pool := self._pools[name], self._slots, rows)
        return pool

    def run(self, tree: Tree, rows: list[int] | None) -> None:
        """Spare rows repeat the first, and so write the same values to the same places."""
        order = [*range(len(tree.tokens)), *[0] * (self.size - len(tree.tokens))]
        tree = Tree(tree.tokens[order], [tree.branches[i] for i in order])
        for fixed, given in zip(self._inputs, self._embed(tree), strict=True):
            fixed.copy_(given)
        np.copyto(self._slots.numpy(), [branch.path[-1] for branch in tree.branches])
        np.copyto(self._rows.numpy(), [rows[i] for i in order] if rows else 0)
        self._attention.move_to(tree.branches)
        self._graph.replay()
