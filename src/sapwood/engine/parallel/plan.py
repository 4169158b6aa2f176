"""`ParallelPlan`: how a `TrainingClient`'s work is spread over processes. The client itself knows nothing of it.

The base class is data parallelism: each rank has the whole model and a part of the batch. Subclasses also shard it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from sapwood.engine.model.base_model import Model
from sapwood.engine.model.weights import Weights
from sapwood.engine.parallel.process_group import SINGLE_PROCESS, ProcessGroup
from sapwood.engine.scoring.datum import Targets
from sapwood.engine.scoring.score import Outputs
from sapwood.engine.tree.micro_batches import MicroBatch
from sapwood.engine.tree.prefix_tree import balance_by_subtree


@dataclass(frozen=True)
class Shard:
    """This rank holds `start` up to `stop`, of the `size` entries along `dim`."""

    dim: int
    start: int
    stop: int
    size: int

    def of(self, whole: Tensor) -> Tensor:
        return whole.narrow(self.dim, self.start, self.stop - self.start)


class ParallelPlan:
    model: Model

    def __init__(self, data_group: ProcessGroup = SINGLE_PROCESS) -> None:
        self.data_group = data_group
        """The ranks that divide a batch among them."""
        self.is_main = data_group.share.index == 0
        """Only the main rank gets gathered tensors, and writes files."""
        self.shard_group = SINGLE_PROCESS
        """The ranks that hold the shards of one model."""
        self.shards: dict[str, Shard] = {}

    def apply(self, model: Model, weights: Weights) -> Weights:
        """Applies the plan to a model, and returns this rank's shards of its new weights."""
        self.model = model
        return weights

    @property
    def is_pass_local(self) -> bool:
        """Whether a pass uses no collectives, so that one rank can retry it alone."""
        return self.shard_group is SINGLE_PROCESS

    def own_data(self, data: Sequence[Targets]) -> list[int]:
        """Indices of this rank's part of the data that have anything to score."""
        own = [i for i, datum in enumerate(data) if len(datum.targets)]
        if self.data_group.share.count == 1:
            return own
        parts = balance_by_subtree([data[i].tokens for i in own], self.data_group.share.count)
        return [own[i] for i in parts[self.data_group.share.index]]

    def in_step(self, batches: Sequence[MicroBatch], weights: Weights) -> Iterator[MicroBatch]:
        """Yields this rank's micro-batches. Between them, it may make empty passes to join the others' collectives."""
        return iter(batches)

    @contextmanager
    def using(self, weights: Weights) -> Iterator[None]:
        with self.model.using(weights):
            yield

    def forward(self, compute: Callable[[], Outputs]) -> Outputs:
        """Calls one forward pass. A plan that must gather parameters for it does so here."""
        return compute()

    def move_model(self, device: torch.device) -> None:
        self.model.module.to(device)

    def reduce_gradients(self, parameters: Mapping[str, Tensor]) -> Tensor | None:
        """All-reduces the gradients. Returns their global norm, or None if no rank has a gradient."""
        present = self.data_group.gather({name for name, x in parameters.items() if x.grad is not None})
        gradients = {}
        for name, parameter in parameters.items():
            if any(name in names for names in present):
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                gradients[name] = parameter.grad
        if not gradients:
            return None
        self.all_reduce_gradients(gradients)
        norm = torch.nn.utils.get_total_norm([x for name, x in gradients.items() if name not in self.shards])
        if shard := [x for name, x in gradients.items() if name in self.shards]:
            squares = self.shard_group.all_reduce(torch.nn.utils.get_total_norm(shard) ** 2)
            norm = (norm**2 + squares).sqrt()
        return norm

    def all_reduce_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        self.data_group.all_reduce_together(list(gradients.values()))

    def shard(self, name: str, whole: Tensor) -> Tensor:
        """This rank's shard of a parameter, or of a tensor of its shape. A scalar is not sharded."""
        return self.shards[name].of(whole).clone() if name in self.shards and whole.ndim else whole

    def gather(self, name: str, part: Tensor) -> Tensor:
        """The inverse of `shard`. Every rank must call it, and only the main one gets the full tensor."""
        if name not in self.shards or not part.ndim:
            return part
        whole = torch.zeros(self.full_shape(name, part), dtype=part.dtype, device=self.model.device)
        self.shards[name].of(whole).copy_(part.detach())
        self.shard_group.all_reduce(whole)
        return whole.cpu() if self.is_main else part

    def full_shape(self, name: str, part: Tensor) -> tuple[int, ...]:
        shard = self.shards.get(name)
        return tuple(shard.size if shard and dim == shard.dim else size for dim, size in enumerate(part.shape))

    def shards_on(self, device: torch.device, weights: Weights) -> dict[str, Tensor]:
        return {name: self.shard(name, x.detach()).to(device).requires_grad_() for name, x in weights.tensors.items()}
