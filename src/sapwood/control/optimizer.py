"""`FlatAdam`: AdamW on one flat vector. The policy's parameters are views into it.

For a small policy, per-tensor overhead dominates a step, so this is several times faster than stepping each tensor.
"""

import math

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors

from sapwood.core.errors import InputError
from sapwood.engine.parallel.process_group import ProcessGroup
from sapwood.system.progress import note_progress


class FlatAdam:
    def __init__(self, policy: nn.Module, weight_decay: float, max_grad_norm: float, group: ProcessGroup) -> None:
        self._group = group
        trained = {name: parameter for name, parameter in policy.named_parameters() if parameter.requires_grad}
        self.order, self._parameters = list(trained), list(trained.values())
        if {parameter.dtype for parameter in self._parameters} != {torch.float32}:
            raise InputError(f"{type(policy).__name__} needs parameters to train, all of them float32")
        self._flat = torch.cat([parameter.detach().flatten() for parameter in self._parameters])
        for parameter, part in zip(
            self._parameters, self._flat.split([p.numel() for p in self._parameters]), strict=True
        ):
            parameter.data = part.view_as(parameter)
        self._weight_decay, self._max_grad_norm = weight_decay, max_grad_norm
        moments = {name: torch.zeros_like(self._flat) for name in ("exp_avg", "exp_avg_sq")}
        self.state = {"step": self._flat.new_zeros(()), **moments}

    def load(self, state: dict[str, Tensor]) -> None:
        for name, own in self.state.items():
            own.copy_(state[name])

    def step(self, loss: Tensor | None, learning_rate: float) -> float:
        """All-reduces (sums) the ranks' gradients, and steps if the norm is finite. Returns the unclipped norm."""
        note_progress()
        if loss is None:
            gradient = torch.zeros_like(self._flat)
        else:
            parts = torch.autograd.grad(loss, self._parameters, allow_unused=True, materialize_grads=True)
            gradient = _flatten_dense_tensors(parts)
        self._group.all_reduce(gradient)
        if not math.isfinite(norm := torch.linalg.vector_norm(gradient).item()):
            return norm
        if 0 < self._max_grad_norm < norm:
            gradient *= self._max_grad_norm / norm
        self.state["step"] += 1
        step, mean, square = ([tensor] for tensor in self.state.values())
        torch._fused_adamw_(  # torch.optim's wrapper takes longer than this kernel
            *([self._flat], [gradient], mean, square, [], step),
            amsgrad=False,
            maximize=False,
            lr=learning_rate,
            beta1=0.9,
            beta2=0.999,
            eps=1e-5,
            weight_decay=self._weight_decay,
        )
        return norm
