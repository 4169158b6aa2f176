"""FSDP2, applied from outside: each rank holds a shard of every base parameter, and all-gathers a layer at a time."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise, zip_longest
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

from sapwood.engine.model.base_model import Model
from sapwood.engine.model.weights import Weights
from sapwood.engine.parallel.plan import ParallelPlan, Shard
from sapwood.engine.parallel.process_group import ProcessGroup
from sapwood.engine.scoring.datum import Targets
from sapwood.engine.scoring.score import BatchScorer, Outputs
from sapwood.engine.tree.micro_batches import MicroBatch

_DUMMY = Targets(*[np.zeros(1, np.int64)] * 3, 1.0, [None])  # type: ignore[call-arg, arg-type]


class _Root(nn.Module):
    """Wraps a pass in one module call, so that FSDP keeps the embeddings and the LM head gathered for all of it."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, compute: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        return compute()


class FullySharded(ParallelPlan):
    """Shards the base model with FSDP2. An adapter is small, so it is replicated on every rank."""

    def __init__(self, device: torch.device, replicates_towers: bool = False) -> None:
        """With `replicates_towers`, each rank has a whole frozen image encoder, and so can encode its own images."""
        super().__init__(ProcessGroup(dist.group.WORLD))
        self.shard_group, self._device, self._replicates_towers = self.data_group, device, replicates_towers

    def apply(self, model: Model, weights: Weights) -> Weights:
        share = self.data_group.share
        for name, full in () if weights.lora else weights.tensors.items():
            rows = math.ceil(len(full) / share.count)  # as FSDP shards: the last ones may be short, or empty
            start, stop = (min(rows * index, len(full)) for index in (share.index, share.index + 1))
            self.shards[name] = Shard(0, start, stop, len(full))
        model.module.requires_grad_(not weights.lora)
        mesh, self._root = init_device_mesh(self._device.type, (share.count,)), _Root(model.module)
        in_fp32 = MixedPrecisionPolicy(reduce_dtype=torch.float32)  # a sum over ranks would round away in bf16
        sharded = nn.ModuleList([model.decoder, model.head]) if self._replicates_towers else model.module
        towers = set(model.module.parameters()) - set(sharded.parameters())
        for parameter in towers:
            parameter.data = parameter.data.to(self._device)
        for layer in sharded.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                fully_shard(layer, mesh=mesh, mp_policy=in_fp32)
        fully_shard(self._root, mesh=mesh, mp_policy=in_fp32, ignored_params=towers)
        model.forget_parameters()
        model.device, self.model = self._device, model
        self._base = {name: x.to_local().detach().clone() for name, x in self._dtensors().items()}
        return replace(weights, tensors=self.shards_on(self._device, weights))

    def _dtensors(self) -> dict[str, Any]:
        return {name: x for name, x in self.model.module.named_parameters() if name in self.shards}

    @contextmanager
    def using(self, weights: Weights) -> Iterator[None]:
        """Full weights are copied into FSDP's own shards, and their gradients back out."""
        with torch.no_grad():
            for name, shard in self._dtensors().items():
                shard.to_local().copy_((weights.tensors or self._base)[name])
        with self.model.using(weights if weights.lora else replace(weights, tensors={})):
            yield
        for module in self._root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # a pass with no backward leaves the root unsharded, and that copy would go stale
        for name, shard in self._dtensors().items():
            if shard.grad is not None:
                own = weights.tensors[name]
                gradient = shard.grad.to_local().float() * self.data_group.share.count  # FSDP gives the mean
                own.grad, shard.grad = gradient if own.grad is None else own.grad + gradient, None

    def forward(self, compute: Callable[[], Outputs]) -> Outputs:
        names = list[str]()

        def flat() -> tuple[Tensor, ...]:
            names.extend(outputs := compute())
            return tuple(x.clone() for x in outputs.values())  # FSDP can't hook a view

        tensors = self._root(flat)
        return dict(zip(names, tensors, strict=True))

    def in_step(self, batches: Sequence[MicroBatch], weights: Weights) -> Iterator[MicroBatch]:
        """Every pass all-gathers, and backward does again. So all ranks make as many passes of each kind, in turn."""
        ends = [-1, *(number for number, batch in enumerate(batches) if not batch.is_repeated)]
        rounds = [batches[last + 1 : end + 1] for last, end in pairwise(ends)]
        sizes = zip_longest(*self.data_group.gather([len(own) for own in rounds]), fillvalue=0)
        for own, counts in zip_longest(rounds, sizes, fillvalue=()):
            for _ in range(max(counts) - (len(own) or 1)):
                with torch.no_grad():
                    self._empty_pass(weights)
            yield from own
            if not own:
                self._empty_pass(weights)

    def _empty_pass(self, weights: Weights) -> None:
        scorer = BatchScorer(self.model, [_DUMMY], run=self.forward)
        with self.using(weights):
            logprobs = scorer.score(scorer.schedule.forward[0]).outputs["logprobs"]
            if torch.is_grad_enabled():
                (logprobs.sum() * 0).backward()

    def move_model(self, device: torch.device) -> None:
        self._root.to(device)  # FSDP follows a move only of the modules that it wraps
        self._base = {name: x.to(device) for name, x in self._base.items()}

    def all_reduce_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        self.data_group.all_reduce_together([x for name, x in gradients.items() if name not in self.shards])
