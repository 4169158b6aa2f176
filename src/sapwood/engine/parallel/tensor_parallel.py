"""Tensor parallelism, applied from outside, as in Shoeybi et al. 2019, "Megatron-LM".

In an attention or MLP block, each rank computes some of the heads or hidden units: the first layers are sharded by
column and the last by row. The block's output is all-reduced in forward, and its input's gradient in backward.
The embeddings and the LM head are sharded by token.
"""

from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sapwood.engine.model.base_model import Model
from sapwood.engine.model.linear import AdaptedLinear
from sapwood.engine.model.shards import Shard
from sapwood.engine.model.weights import Weights
from sapwood.engine.parallel.collectives import SumGradients, SumValues, VocabularyParallel
from sapwood.engine.parallel.layout import TensorSplit
from sapwood.engine.parallel.process_group import ProcessGroup
from sapwood.engine.parallel.sharded import ShardedPlan
from sapwood.system.progress import note_progress


class TensorParallel(ShardedPlan):
    """Each group of `size` consecutive ranks shards one model replica. The replicas divide the batch."""

    def __init__(self, device: torch.device, size: int, timeout: timedelta | None = None) -> None:
        self.replicas: Any = dist.group.WORLD
        tensor = None
        if size > 1:
            grid = torch.arange(dist.get_world_size()).view(-1, size)
            self.replicas, tensor = (dist.new_subgroups_by_enumeration(x.tolist(), timeout)[0] for x in (grid.T, grid))
        super().__init__(device, ProcessGroup(self.replicas), ProcessGroup(tensor))

    def apply(self, model: Model, adapter: Weights | None) -> Weights:
        self.model, tensors = model, adapter.tensors if adapter else {}
        shapes = model.shapes | {name: tuple(x.shape) for name, x in tensors.items()}
        self.split = TensorSplit.of(model, shapes, self.tensor_group.share)
        self.shards = dict(self.split.shards)
        for name, by_column in self.split.by_column.items():
            self._split_layer(model.linears[name], self.shards[f"{name}.weight"], by_column)
        if self.split.has_vocabulary:
            self._split_vocabulary(model.decoder.get_input_embeddings(), model.head)
        own = self.load_shards(trains_all=not adapter)
        model.device = self.device
        if not adapter:
            return self.full_weights(own)
        parts = {name: self.shards[name].of(x) if name in self.shards else x for name, x in tensors.items()}
        parts = {name: x.detach().to(self.device, copy=True).contiguous() for name, x in parts.items()}
        return replace(adapter, tensors={name: x.requires_grad_() for name, x in parts.items()})

    def load_shards(self, trains_all: bool) -> dict[str, Tensor]:
        """Gives the model its parameters on this rank's device. With `trains_all`, returns them in fp32."""
        model = self.model
        for name in model.shapes:
            model.base.tensors[name].data = model.read(name, self.tensor_part(name)).to(self.device)
            note_progress()
        model.module.to(self.device)
        return {name: model.base.tensors[name].detach().float() for name in model.shapes} if trains_all else {}

    def tensor_part(self, name: str) -> Shard:
        return self.split.shards.get(name) or Shard.all_of(self.model.shapes[name])

    def _split_layer(self, layer: Any, shard: Shard, by_column: bool) -> None:
        layer.out_features, layer.in_features = shard.shape
        if by_column:
            layer.register_forward_pre_hook(self._reduce_input_grad)
        else:
            layer.register_forward_hook(self._reduce_output)

    def _reduce_input_grad(self, layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return SumGradients.apply(inputs[0], self.tensor_group)

    def _reduce_output(self, layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        term = output if layer.bias is None else output - layer.bias  # or every rank would add the bias
        total = SumValues.apply(term, self.tensor_group)
        return total if layer.bias is None else total + layer.bias

    def _split_vocabulary(self, embedding: Any, head: AdaptedLinear) -> None:
        """Each rank embeds the tokens that it has, and zeros for the rest."""
        own, look_up = self.tensor_group.share.of(range(embedding.num_embeddings)), embedding.forward
        if embedding.padding_idx is not None:
            embedding.padding_idx = own.index(embedding.padding_idx) if embedding.padding_idx in own else None

        def forward(ids: Tensor) -> Tensor:
            is_own = (ids >= own.start) & (ids < own.stop)
            return SumValues.apply(look_up((ids - own.start) * is_own) * is_own[..., None], self.tensor_group)

        embedding.forward, head.op = forward, VocabularyParallel(head.op, self.tensor_group)
