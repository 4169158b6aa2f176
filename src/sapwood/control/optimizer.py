"""`FlatAdam`: AdamW on flat vectors. The policy's parameters and their gradients are views into them.

For a small policy, per-tensor overhead dominates a step, so this is several times faster than stepping each tensor.
A parameter that FSDP has sharded stays in FSDP's memory, and each rank keeps Adam's moments for its own shard.
"""

import math
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor, nn

from sapwood.control.sharding import gathered, is_sharded, local, own_part
from sapwood.core.errors import InputError
from sapwood.engine.parallel.process_group import ProcessGroup
from sapwood.system.progress import note_progress

CRITIC_MODULES = ("critic", "value_head")
_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class AdamSettings:
    weight_decay: float
    max_grad_norm: float
    beta2: float = 0.999
    eps: float = 1e-5
    critic_scale: float | None = None
    """The critic's learning rate, as a multiple of the actor's."""


@dataclass(frozen=True)
class _Segment:
    """One sharded parameter, or neighbouring replicated ones as a flat vector."""

    weights: Tensor
    gradient: Tensor
    moments: list[Tensor]
    lr_scale: float
    is_sharded: bool


class FlatAdam:
    def __init__(self, policy: nn.Module, settings: AdamSettings, group: ProcessGroup) -> None:
        self._settings, self._group = settings, group
        trained = {name: parameter for name, parameter in policy.named_parameters() if parameter.requires_grad}
        self.order, self._parameters = list(trained), list(trained.values())
        if {parameter.dtype for parameter in self._parameters} != {torch.float32}:
            raise InputError(f"{type(policy).__name__} needs parameters to train, all of them float32")
        critics = {name for name in trained if name.partition(".")[0] in CRITIC_MODULES}
        if settings.critic_scale and not critics:
            raise InputError(
                f"control.critic_learning_rate needs a module named {' or '.join(CRITIC_MODULES)}, and "
                f"{type(policy).__name__} has none"
            )
        self._sizes = [local(parameter).numel() for parameter in self._parameters]
        self._gradient = local(self._parameters[0]).new_zeros(sum(self._sizes))
        self._moments = {name: torch.zeros_like(self._gradient) for name in _MOMENTS}
        self.steps = self._gradient.new_zeros(())

        def kind(name: str) -> tuple[float, str | None]:
            return (name in critics and settings.critic_scale) or 1.0, name if is_sharded(trained[name]) else None

        self._segments, start = [], 0
        for (scale, sharded), names in groupby(trained, kind):
            parameters = [trained[name] for name in names]
            span = slice(start, start := start + sum(local(parameter).numel() for parameter in parameters))
            weights = parameters[0] if sharded else _flatten(parameters, self._gradient[span])
            moments = [moment[span] for moment in self._moments.values()]
            self._segments.append(_Segment(weights, self._gradient[span], moments, scale, bool(sharded)))
        self._sharded = [segment for segment in self._segments if segment.is_sharded]

    def state(self) -> dict[str, Tensor]:
        """Each moment is one vector over the whole parameters, however they are sharded. Every rank must call it."""

        def whole(moment: Tensor) -> Tensor:
            pairs = zip(moment.split(self._sizes), self._parameters, strict=True)
            return torch.cat([gathered(part.view_as(local(x)), x).flatten() for part, x in pairs])

        return {"step": self.steps} | {name: whole(x) if self._sharded else x for name, x in self._moments.items()}

    def load(self, state: dict[str, Tensor]) -> None:
        self.steps.copy_(state["step"])
        for name, moment in self._moments.items():
            saved = state[name].split([parameter.numel() for parameter in self._parameters])
            for own, whole, parameter in zip(moment.split(self._sizes), saved, self._parameters, strict=True):
                own.copy_(own_part(whole.view(parameter.shape), parameter).flatten())

    def accumulate(self, loss: Tensor) -> None:
        """Adds the gradient of one micro-batch's loss to that of the next step."""
        note_progress()
        loss.backward()
        for segment in self._sharded:
            if segment.weights.grad is not None:  # FSDP gives the mean over the ranks
                segment.gradient.add_(local(segment.weights.grad).flatten(), alpha=self._group.share.count)
                segment.weights.grad = None

    def step(self, learning_rate: float) -> float:
        """All-reduces (sums) the ranks' gradients, and steps if the norm is finite. Returns the unclipped norm."""
        settings = self._settings
        if math.isfinite(norm := self._reduce()):
            if 0 < settings.max_grad_norm < norm:
                self._gradient *= settings.max_grad_norm / norm
            self.steps += 1
            for segment in self._segments:
                weights = local(segment.weights).view(-1) if segment.is_sharded else segment.weights
                torch._fused_adamw_(  # torch.optim's wrapper takes longer than this kernel
                    *([weights], [segment.gradient], segment.moments[:1], segment.moments[1:], [], [self.steps]),
                    amsgrad=False,
                    maximize=False,
                    lr=learning_rate * segment.lr_scale,
                    beta1=0.9,
                    beta2=settings.beta2,
                    eps=settings.eps,
                    weight_decay=settings.weight_decay,
                )
        self._gradient.zero_()
        return norm

    def _reduce(self) -> float:
        """Sums the replicated gradients over the ranks, and returns the norm of the whole gradient."""
        if not self._sharded:
            return torch.linalg.vector_norm(self._group.all_reduce(self._gradient)).item()
        replicated = [segment.gradient for segment in self._segments if not segment.is_sharded]
        self._group.all_reduce_together(replicated)
        own = torch.stack([torch.linalg.vector_norm(segment.gradient) for segment in self._sharded]).square().sum()
        return math.sqrt(self._group.all_reduce(own) + sum(torch.linalg.vector_norm(x) ** 2 for x in replicated))


def _flatten(parameters: list[nn.Parameter], gradient: Tensor) -> Tensor:
    """Moves the parameters into one vector, and has autograd add their gradients to `gradient`."""
    flat, sizes = torch.cat([x.detach().flatten() for x in parameters]), [x.numel() for x in parameters]
    for parameter, part, own in zip(parameters, flat.split(sizes), gradient.split(sizes), strict=True):
        parameter.data = part.view_as(parameter)
        parameter.grad = own.view_as(parameter)
    return flat
