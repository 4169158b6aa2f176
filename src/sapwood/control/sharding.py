"""FSDP2 for an action policy: each rank holds a shard of every transformer layer, and all-gathers one at a time."""

from typing import Any

import torch
from torch import Tensor, nn

from sapwood.core.errors import InputError
from sapwood.engine.parallel.process_group import ProcessGroup


def shard_layers(module: nn.Module, ranks: ProcessGroup, device: torch.device) -> None:
    """Parameters outside the layers stay replicated. All ranks must then call the layers equally often."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from transformers.modeling_layers import GradientCheckpointingLayer

    if not (layers := [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]):
        raise InputError(f"cluster.fsdp shards transformers' layers, and {type(module).__name__} has none")
    mesh = init_device_mesh(device.type, (ranks.share.count,))
    for layer in layers:
        fully_shard(layer, mesh=mesh, reshard_after_forward=True)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")  # importing DTensor takes half a second


def local(tensor: Any) -> Tensor:
    """This rank's part of a tensor, sharing its memory."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


def gathered(part: Tensor, like: Any) -> Tensor:
    """The whole tensor, on the CPU, of which `part` is this rank's share under the layout of `like`."""
    if is_sharded(like):
        layout = {"shape": like.shape, "stride": like.stride()}
        part = type(like.detach()).from_local(part, like.device_mesh, like.placements, **layout).full_tensor()
    return part.to("cpu", copy=True)


def own_part(whole: Tensor, like: Any) -> Tensor:
    """This rank's share of `whole`, under the layout of `like`. FSDP's last shards may be short, or empty."""
    if not is_sharded(like):
        return whole
    parts, rank = whole.chunk(like.device_mesh.size()), like.device_mesh.get_local_rank()
    return parts[rank] if rank < len(parts) else whole[:0]
