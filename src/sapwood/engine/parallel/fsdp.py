"""FSDP2, applied from outside: each process holds a slice of every base parameter, and gathers a layer at a time."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

from sapwood.engine.backends.cpu.activation_reuse import Replay
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.weights import Weights
from sapwood.engine.parallel.plan import Cut, Layout
from sapwood.engine.parallel.process_group import Peers
from sapwood.engine.scoring.datum import Targets
from sapwood.engine.scoring.score import Scored, score

_NOTHING = Targets(*[np.zeros(1, np.int64)] * 3, 1.0, [None])  # type: ignore[call-arg, arg-type]


class _Root(nn.Module):
    """FSDP gathers the embeddings and the head around one call of a module, and a pass uses the two separately."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, compute: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        return compute()


class FullySharded(Layout):
    """An adapter is small, so every process keeps all of it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(Peers(dist.group.WORLD))
        self._holders, self._device = self.peers, device

    def adopt(self, model: Model, weights: Weights) -> Weights:
        share = self.peers.share
        for name, whole in () if weights.lora else weights.tensors.items():
            rows = math.ceil(len(whole) / share.count)  # as FSDP cuts: the last parts may be short, or empty
            start, stop = (min(rows * index, len(whole)) for index in (share.index, share.index + 1))
            self._cuts[name] = Cut(0, start, stop, len(whole))
        model.module.requires_grad_(not weights.lora)
        mesh, self._root = init_device_mesh(self._device.type, (share.count,)), _Root(model.module)
        for layer in model.module.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                fully_shard(layer, mesh=mesh)
        fully_shard(self._root, mesh=mesh)
        model.forget_parameters()
        model.device, self._model = self._device, model
        self._base = {name: x.to_local().detach().clone() for name, x in self._shards().items()}
        return replace(weights, tensors=self._parts_on(self._device, weights))

    def _shards(self) -> dict[str, Any]:
        return {name: x for name, x in self._model.module.named_parameters() if name in self._cuts}

    @contextmanager
    def using(self, weights: Weights) -> Iterator[None]:
        """Full weights are copied into FSDP's own shards, and their gradients back out."""
        with torch.no_grad():
            for name, shard in self._shards().items():
                shard.to_local().copy_((weights.tensors or self._base)[name])
        with self._model.using(weights if weights.lora else replace(weights, tensors={})):
            yield
        for module in self._root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # a pass with no backward leaves the root gathered, and so soon out of date
        for name, shard in self._shards().items():
            if shard.grad is not None:
                own, gradient = weights.tensors[name], shard.grad.to_local().float() * self.peers.share.count  # a mean
                own.grad, shard.grad = gradient if own.grad is None else own.grad + gradient, None

    def score(
        self, data: Sequence[Targets], entropy: bool, value_head: Mapping[str, Tensor] | None, replay: Replay | None
    ) -> Scored:
        found = []

        def compute() -> tuple[Tensor, ...]:
            found.append(scored := score(self._model, data, entropy, value_head))
            return scored.logprobs.clone(), *(x.clone() for x in scored.others.values())  # FSDP can't hook a view

        logprobs, *others = self._root(compute)
        return Scored(logprobs, dict(zip(found[0].others, others, strict=True)), found[0].tokens_computed)

    def pieces(self, data: Sequence[Targets]) -> list[list[int]]:
        """Every pass gathers from all processes, so one with less work makes empty passes."""
        own = super().pieces(data)
        return own + [[] for _ in range(max(self.peers.gather(len(own))) - len(own))]

    def keep_pace(self, weights: Weights) -> None:
        with self.using(weights):
            logprobs = self.score([_NOTHING], False, None, None).logprobs
            if torch.is_grad_enabled():
                (logprobs.sum() * 0).backward()

    def move_model(self, device: torch.device) -> None:
        self._root.to(device)  # FSDP follows a move only of the modules that it wraps
        self._base = {name: x.to(device) for name, x in self._base.items()}

    def _add_up(self, gradients: Mapping[str, Tensor]) -> None:
        self.peers.add_up_all([x for name, x in gradients.items() if name not in self._cuts])
