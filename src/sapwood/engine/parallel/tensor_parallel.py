"""Tensor parallelism, applied from outside, as in Shoeybi et al. 2019, "Megatron-LM".

In an attention or MLP block, each rank computes some of the heads or hidden units: the first layers are sharded by
column and the last by row. DTensor all-reduces the block's output in forward, and its input's gradient in backward.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate

from sapwood.core.errors import InputError
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.linear import AdaptedLinear
from sapwood.engine.model.weights import Weights, lora_names
from sapwood.engine.parallel.plan import ParallelPlan, Shard
from sapwood.engine.parallel.process_group import ProcessGroup

_HEAD_NORMS = ("q_norm", "k_norm")


class TensorParallel(ParallelPlan):
    """Each group of `size` consecutive ranks shards one model replica. The replicas divide the batch."""

    def __init__(self, device: torch.device, size: int) -> None:
        mesh = init_device_mesh(device.type, (dist.get_world_size() // size, size), mesh_dim_names=("data", "tensor"))
        super().__init__(ProcessGroup(mesh.get_group("data")))
        self._mesh, self.shard_group, self._device = mesh["tensor"], ProcessGroup(mesh.get_group("tensor")), device
        self.is_main = dist.get_rank() == 0
        self._partial: set[str] = set()
        """Replicated tensors inside a sharded block. Each rank has only a partial sum of their gradient."""

    def apply(self, model: Model, weights: Weights) -> Weights:
        blocks = list(_blocks(model))
        if not blocks:
            raise InputError(f"{model.name} has no layers that tensor parallelism can shard. Use cluster.fsdp.")
        heads = getattr(model.module.config.get_text_config(), "num_key_value_heads", None)
        for prefix, block, styles in blocks:
            units = heads if hasattr(block, "head_dim") else None
            if units and units < self.shard_group.share.count:
                raise InputError(f"cluster.tensor_parallel can't exceed the {units} key-value heads of {model.name}")
            for name, style in styles.items():
                self._shard_layer(f"{prefix}.{name}", block.get_submodule(name), style == "colwise", units)
            self._partial |= {f"{prefix}.{key}" for key, _ in block.named_parameters() if key.startswith(_HEAD_NORMS)}
        for name, parameter in model.module.named_parameters():
            parameter.data = self.shard(name, parameter.data)
        model.module.to(self._device)
        model.device, self.model = self._device, model
        return replace(weights, tensors=self.shards_on(self._device, weights))

    def _shard_layer(self, name: str, layer: Any, by_column: bool, units: int | None) -> None:
        """An attention head is never split, so the shards may differ in size."""
        size = layer.out_features if by_column else layer.in_features
        own = self.shard_group.share.of(range(units or size))
        start, stop = (unit * size // (units or size) for unit in (own.start, own.stop))
        shard, (down, up) = Shard(0 if by_column else 1, start, stop, size), lora_names(name)
        if by_column:
            self.shards |= dict.fromkeys((f"{name}.weight", f"{name}.bias", up), shard)
            layer.out_features = stop - start
            layer.register_forward_pre_hook(self._reduce_input_grad)
        else:
            self.shards |= dict.fromkeys((f"{name}.weight", down), shard)
            layer.in_features = stop - start
            layer.register_forward_hook(self._reduce_output)
        self._partial.add(down if by_column else up)

    def _reduce_input_grad(self, layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return DTensor.from_local(inputs[0], self._mesh, [Replicate()]).to_local(grad_placements=[Partial()])

    def _reduce_output(self, layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        term = output if layer.bias is None else output - layer.bias  # or every rank would add the bias
        total = DTensor.from_local(term, self._mesh, [Partial()]).full_tensor()
        return total if layer.bias is None else total + layer.bias

    def all_reduce_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        """A gradient that every rank computes in full is averaged, so that rounding can't make the replicas drift."""
        whole = {name: x for name, x in gradients.items() if name not in self.shards}
        for name in whole.keys() - self._partial:
            whole[name] /= self.shard_group.share.count
        self.shard_group.all_reduce_together(list(whole.values()))
        super().all_reduce_gradients(gradients)


def _blocks(model: Model) -> Iterator[tuple[str, nn.Module, dict[str, str]]]:
    """The blocks to shard, from `transformers`' `base_model_tp_plan`. One with other parameters stays replicated."""
    plan = getattr(model.module.config.get_text_config(), "base_model_tp_plan", None) or {}
    root = next(name for name, module in model.module.named_modules() if module is model.decoder)
    for prefix, block in model.decoder.named_modules():
        pattern = re.sub(r"\b\d+\b", "*", prefix)
        layers = (name for name, child in block.named_children() if isinstance(child, AdaptedLinear))
        styles = {name: plan.get(f"{pattern}.{name}", "") for name in layers}
        others = {name.partition(".")[0] for name, _ in block.named_parameters()} - {*styles, *_HEAD_NORMS}
        if set(styles.values()) == {"colwise", "rowwise"} and not others:
            yield f"{root}.{prefix}", block, styles
