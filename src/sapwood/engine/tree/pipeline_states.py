"""`PipelineStates`: keys and values along a path, where a micro-batch starts before those ahead have gone backward.

A pipeline runs backward in the order of forward, so a node's descendants still go backward before it does. But the
passes overlap, and so each has keys and values of its own, where `PathStates` has one buffer for all.
"""

from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from sapwood.core.records import Ints
from sapwood.engine.tree.micro_batches import MicroBatch
from sapwood.engine.tree.path_states import Extend
from sapwood.engine.tree.tensors import to_device


class PipelineStates:
    def __init__(self) -> None:
        self._last: _PassStates | None = None
        self._grads: dict[Hashable, tuple[Ints, Tensor]] = {}
        """The ancestors of the last micro-batch to go backward, and their gradients in fp32."""

    def begin(self, batch: MicroBatch) -> "_PassStates":
        last, ancestors = self._last, {}
        if last and len(batch.ancestors) and last.values:
            rows = to_device(last.nodes.searchsorted(batch.ancestors), next(iter(last.values.values())).device)
            ancestors = {name: x.index_select(0, rows) for name, x in last.values.items()}
        self._last = _PassStates(batch, ancestors, self._grads)
        return self._last


class _PassStates:
    ends: Ints = np.empty(0, np.int64)

    def __init__(
        self, batch: MicroBatch, ancestors: dict[Hashable, Tensor], grads: dict[Hashable, tuple[Ints, Tensor]]
    ) -> None:
        self.nodes, self._depth = np.concatenate([batch.ancestors, batch.nodes]), len(batch.ancestors)
        self.values, self._grads = ancestors, grads

    def extend(self, layer: Hashable, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return Extend.apply(key, self, (layer, "key")), Extend.apply(value, self, (layer, "value"))

    def write(self, name: Hashable, own: Tensor) -> Tensor:
        self.values[name] = torch.cat([self.values.get(name, own)[: self._depth], own])
        return self.values[name].detach()

    def add_grad(self, name: Hashable, grad: Tensor) -> Tensor:
        total = grad.to(torch.float32, copy=True)
        if name in self._grads:
            nodes, waiting = self._grads[name]
            total.index_add_(0, to_device(self.nodes.searchsorted(nodes), grad.device), waiting)
        self._grads[name] = self.nodes[: self._depth], total[: self._depth].clone()
        return total[self._depth :].to(grad.dtype)
