"""FSDP2, applied from outside: each rank holds a shard of every base parameter, and all-gathers a layer at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import pairwise, zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers.modeling_layers import GradientCheckpointingLayer

from sapwood.engine.model.weights import Weights
from sapwood.engine.parallel.layout import fsdp_part
from sapwood.engine.parallel.tensor_parallel import TensorParallel
from sapwood.engine.scoring.datum import Targets
from sapwood.engine.scoring.score import BatchScorer, Outputs
from sapwood.engine.tree.micro_batches import MicroBatch
from sapwood.system.progress import note_progress

_DUMMY = Targets(*[np.zeros(1, np.int64)] * 3, 1.0, [None])  # type: ignore[call-arg, arg-type]


class _Root(nn.Module):
    """Wraps a pass in one module call, so that FSDP keeps the embeddings and the LM head gathered for all of it."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, compute: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        return compute()


class FullySharded(TensorParallel):
    """Shards what tensor parallelism leaves a rank over the replicas too. An adapter is small, so FSDP leaves it.

    Where all weights train, FSDP's shards are the trained fp32 tensors, and it casts them as it gathers.
    """

    def __init__(
        self, device: torch.device, size: int = 1, timeout: timedelta | None = None, replicates_towers: bool = False
    ) -> None:
        """With `replicates_towers`, each rank has a whole frozen image encoder, and so can encode its own images."""
        super().__init__(device, size, timeout)
        self._replicates_towers = replicates_towers
        self._trained: dict[str, Any] = {}
        """FSDP's parameters, if they train."""

    def load_shards(self, trains_all: bool) -> dict[str, Tensor]:
        model = self.model
        self._root, names = _Root(model.module), {x: name for name, x in model.module.named_parameters()}
        sharded = nn.ModuleList([model.decoder, model.head]) if self._replicates_towers else model.module
        towers = names.keys() - set(sharded.parameters())
        for parameter in towers:
            parameter.data = model.read(name := names.pop(parameter), self.tensor_part(name)).to(self.device)
        # A sum over ranks, or over micro-batches, would round away in bf16.
        precision = MixedPrecisionPolicy(model.dtype if trains_all else None, torch.float32, cast_forward_inputs=False)
        mesh = DeviceMesh.from_group(self.replicas, self.device.type)
        layers = [layer for layer in sharded.modules() if isinstance(layer, GradientCheckpointingLayer)]
        for module in (*reversed(layers), self._root):
            own = {key: (names.pop(x), x) for key, x in module.named_parameters() if x in names}
            parts = {key: self._take_part(name, x, trains_all) for key, (name, x) in own.items()}
            unit: Any = fully_shard(module, mesh=mesh, mp_policy=precision, ignored_params=towers)
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            for key, (_, whole) in own.items():
                whole.data = whole.new_empty(0)
                unit.get_parameter(key).detach().to_local().copy_(parts.pop(key))
            note_progress()
        model.base.forget()
        self._trained = dict(model.module.named_parameters()) if trains_all else {}
        return {name: x.detach().to_local() for name, x in self._trained.items()}

    def _take_part(self, name: str, parameter: Tensor, trains: bool) -> Tensor:
        """Reads this rank's shard, and leaves the parameter empty, in the shape and dtype for FSDP to shard."""
        local = self.tensor_part(name)
        part = self.model.read(name, shard := fsdp_part(local, self.data_group.share))
        parameter.data = torch.empty(local.shape, dtype=torch.float32 if trains else part.dtype, device=self.device)
        parameter.requires_grad_(trains)
        self.shards[name] = shard
        return part

    def full_weights(self, tensors: Mapping[str, Tensor]) -> Weights:
        self._own = tensors
        return super().full_weights(tensors)

    @contextmanager
    def using(self, weights: Weights) -> Iterator[None]:
        with self._holding(weights) if self._trained else self.model.using(weights):
            yield
        for module in self._root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # a pass with no backward leaves the root unsharded, and that copy would go stale

    @contextmanager
    def _holding(self, weights: Weights) -> Iterator[None]:
        """FSDP adds to the trained tensors' own gradients. Other weights, such as the reference, borrow their place."""
        others = {name: x for name, x in weights.tensors.items() if x is not self._own[name]}
        kept = {name: self._own[name].detach().clone() for name in others}
        self._overwrite(others)
        for name, parameter in self._trained.items():
            if (grad := self._own[name].grad) is not None:
                layout = {"shape": parameter.shape, "stride": parameter.stride()}
                parameter.grad = DTensor.from_local(grad, parameter.device_mesh, parameter.placements, **layout)
        try:
            yield
        finally:
            self._follow_fsdp()
            self._overwrite(kept)
            for name, parameter in self._trained.items():
                if parameter.grad is not None:
                    self._own[name].grad, parameter.grad = parameter.grad.to_local(), None

    @torch.no_grad()
    def _overwrite(self, values: Mapping[str, Tensor]) -> None:
        for name, x in values.items():
            self._own[name].copy_(x)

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
        self._trained = dict(self.model.module.named_parameters()) if self._trained else {}
        self._follow_fsdp()

    def _follow_fsdp(self) -> None:
        """FSDP may put a shard in new memory, to pad it or as it moves."""
        for name, parameter in self._trained.items():
            self._own[name].data = parameter.detach().to_local()

    def sum_over_replicas(self, gradients: Mapping[str, Tensor]) -> None:
        super().sum_over_replicas({name: x for name, x in gradients.items() if name not in self._trained})
