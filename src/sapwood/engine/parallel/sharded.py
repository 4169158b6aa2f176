"""`ShardedPlan`: what all plans do in which a rank has only a part of the model."""

import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from sapwood.engine.model.weights import Weights
from sapwood.engine.parallel.layout import TensorSplit
from sapwood.engine.parallel.plan import ParallelPlan
from sapwood.engine.parallel.process_group import ProcessGroup


class ShardedPlan(ParallelPlan):
    is_sharded = True

    def __init__(self, device: torch.device, data_group: ProcessGroup, tensor_group: ProcessGroup) -> None:
        super().__init__(data_group)
        self.device, self.tensor_group, self.world = device, tensor_group, ProcessGroup(dist.group.WORLD)
        self.split = TensorSplit()

    def full_weights(self, tensors: Mapping[str, Tensor]) -> Weights:
        """Makes these fp32 shards the trained weights. They take the place of the model's own."""
        weights = Weights(uuid.uuid4().hex, 0, {name: x.requires_grad_() for name, x in tensors.items()})
        self.model.base.release(weights, self.device)
        return weights

    def all_reduce_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        """A gradient that every rank computes in full is averaged, so that rounding can't make the replicas drift."""
        whole = {name: x for name, x in gradients.items() if name not in self.split.shards}
        for name in whole.keys() - self.split.partial if self.tensor_group.share.count > 1 else ():
            whole[name] /= self.tensor_group.share.count
        self.tensor_group.all_reduce_together(list(whole.values()))
        self.sum_over_replicas(gradients)

    def sum_over_replicas(self, gradients: Mapping[str, Tensor]) -> None:
        super().all_reduce_gradients(gradients)

    def gradient_norm(self, gradients: Mapping[str, Tensor]) -> Tensor:
        own = torch.nn.utils.get_total_norm([gradients[name] for name in self.owned(gradients)])
        return self.world.all_reduce(own.to(self.device) ** 2).sqrt()

    def owned(self, names: Iterable[str]) -> list[str]:
        """Replicas take turns, so that they share the work of saving."""
        holders, mine = defaultdict(list), [(name, self.shards.get(name)) for name in names]
        for rank, parts in enumerate(self.world.gather(mine)):
            for part in parts:
                holders[part].append(rank)
        owners = {part: ranks[turn % len(ranks)] for turn, (part, ranks) in enumerate(holders.items())}
        return [part[0] for part in mine if owners[part] == self.world.share.index]

    def gathered(self, weights: Weights) -> Weights:
        return replace(weights, tensors={name: self._whole(name, x) for name, x in weights.tensors.items()})

    def _whole(self, name: str, part: Tensor) -> Tensor:
        if not (shard := self.split.shards.get(name)):
            return part
        whole = torch.zeros(shard.whole, dtype=part.dtype, device=self.device)
        shard.of(whole).copy_(part.detach())
        return self.tensor_group.all_reduce(whole).cpu()
