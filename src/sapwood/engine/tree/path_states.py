"""`PathStates`: every layer's states along the one path that a micro-batch starts from, and their gradients."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from sapwood.core.records import Ints
from sapwood.engine.tree.micro_batches import MicroBatch
from sapwood.engine.tree.tensors import move_rows, to_device


class BatchStates(Protocol):
    def begin(self, batch: MicroBatch) -> Any:
        """The states for one micro-batch's pass, or None if it neither needs any nor leaves any."""


StatesFactory = Callable[[Sequence[MicroBatch]], BatchStates]


class PathStates:
    """The `LayerStates` of one micro-batch after another, in a schedule's order.

    Keys and values have a row for each ancestor and then for each node, and so do their gradients. Recurrent states
    are kept only at nodes from which another micro-batch goes on. Gradients are summed in fp32.
    """

    ends: Ints

    def __init__(self, batches: Sequence[MicroBatch]) -> None:
        self._size = max((len(batch.ancestors) + len(batch.nodes) for batch in batches), default=0)
        self._joints = np.unique([node for batch in batches for node in _outside_parents(batch)])
        """The nodes from which some micro-batch goes on."""
        self._values: dict[Hashable, Tensor] = {}
        self._grads: dict[Hashable, Tensor] = {}
        self._recurrent: dict[int, dict[Hashable, Tensor]] = {}
        self._rows: Ints = np.empty(0, np.int64)
        """The node in each row of the keys and values."""
        self._with_grads: Ints = np.empty(0, np.int64)
        """The nodes whose gradients wait in the first rows: the ancestors of the last micro-batch that was trained."""

    def begin(self, batch: MicroBatch) -> "PathStates | None":
        """Call it in the grad mode of the pass. Returns None if the pass neither needs states nor leaves any."""
        self._depth, self._trains = len(batch.ancestors), torch.is_grad_enabled()
        move_rows(self._values, self._rows.searchsorted(batch.ancestors), np.arange(self._depth))
        self._rows = np.concatenate([batch.ancestors, batch.nodes])
        if self._trains:
            _move_grads(self._grads, self._rows.searchsorted(self._with_grads), len(self._rows))
            self._with_grads = batch.ancestors
        live = np.concatenate([self._rows, self._with_grads])
        self._recurrent = {node: states for node, states in self._recurrent.items() if node in live}
        self.ends = self._depth + np.flatnonzero(np.isin(batch.nodes, self._joints))
        return self if self._depth or len(self.ends) else None

    def extend(self, layer: Hashable, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return Extend.apply(key, self, (layer, "key")), Extend.apply(value, self, (layer, "value"))

    def write(self, name: Hashable, own: Tensor) -> Tensor:
        """Stores the nodes' rows. Returns all rows, without a copy."""
        if name not in self._values:
            self._values[name] = own.new_empty(self._size, *own.shape[1:])
        rows = self._values[name][: len(self._rows)]
        rows[self._depth :] = own
        return rows.detach()

    def add_grad(self, name: Hashable, grad: Tensor) -> Tensor:
        """Adds a gradient of all rows. Returns the nodes' part, which includes what their descendants left."""
        if name not in self._grads:
            self._grads[name] = grad.new_zeros(self._size, *grad.shape[1:], dtype=torch.float32)
        return self._grads[name][: len(grad)].add_(grad)[self._depth :].to(grad.dtype, copy=True)

    def load(self, layer: Hashable, rows: Ints) -> Tensor:
        return torch.stack([self._recurrent[node][layer] for node in self._rows[rows].tolist()])

    def save(self, layer: Hashable, rows: Ints, states: Tensor, output: Tensor) -> Tensor:
        nodes = self._rows[rows].tolist()
        if not self._trains:
            for node, state in zip(nodes, states, strict=True):
                self._recurrent.setdefault(node, {})[layer] = state.to(torch.float32, copy=True).requires_grad_()
            return output
        if not states.requires_grad:
            return output
        leaves = [self._recurrent.get(node, {}).get(layer) for node in nodes]
        return _AddStateGrads.apply(output, states, leaves)


def _outside_parents(batch: MicroBatch) -> list[int]:
    parents = (branch.path[branch.start - 1] for branch in batch.tree.branches if branch.start)
    return [batch.ancestors[row] for row in parents if row < len(batch.ancestors)]


def _move_grads(buffers: dict[Hashable, Tensor], targets: Ints, rows: int) -> None:
    """Moves the first rows to `targets`, which ascend, and zeroes the others."""
    if buffers:
        kept = int((targets == np.arange(len(targets))).sum())
        target = to_device(targets[kept:], next(iter(buffers.values())).device)
        for buffer in buffers.values():
            moved = buffer[kept : len(targets)].clone()
            buffer[kept:rows] = 0
            buffer[target] = moved


class Extend(torch.autograd.Function):
    """Joins a pass's rows to its ancestors' with `states.write`, and hands their gradient to `states.add_grad`."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, states: Any, name: Hashable) -> Tensor:
        ctx.states, ctx.key = states, name
        return states.write(name, own)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.states.add_grad(ctx.key, grad), None, None


class _AddStateGrads(torch.autograd.Function):
    """Passes `output` through. In backward, `states` get the gradients that descendants left in their saved copies."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, states: Tensor, leaves: Sequence[Tensor | None]) -> Tensor:
        ctx.leaves, ctx.zero = leaves, states.new_zeros(()).expand(states.shape[1:])
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        grads = [ctx.zero if leaf is None or leaf.grad is None else leaf.grad.to(ctx.zero) for leaf in ctx.leaves]
        return grad, torch.stack(grads), None
