"""A dense linear layer in fp32 on a CPU: the faster of oneDNN and MKL, and fewer tensors saved for backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sapwood.engine.backends.cpu.matmul import cpu_matmul
from sapwood.engine.model.linear import AdaptedLinear, Dense

Projector = Callable[[AdaptedLinear, Tensor], Tensor]
"""Gives a linear layer's result for some rows, from a cache or a merged copy of its weights."""


class CpuDense(Dense):
    def base(self, layer: AdaptedLinear, x: Tensor, outputs: Tensor | None) -> Tensor:
        if x.dtype != torch.float32:
            return super().base(layer, x, outputs)
        weight, bias = self.parameters(layer, outputs)
        return cpu_matmul(x, weight) if bias is None else cpu_matmul(x, weight).add_(bias)

    def __call__(self, layer: AdaptedLinear, x: Tensor, outputs: Tensor | None = None) -> Tensor:
        if x.dtype == torch.float32 and torch.is_grad_enabled():
            return self.with_gradient(layer, x, outputs)
        return super().__call__(layer, x, outputs)

    def with_gradient(
        self, layer: AdaptedLinear, x: Tensor, outputs: Tensor | None = None, known: Tensor | None = None
    ) -> Tensor:
        down, up, scale = layer.lora_for(outputs) or (None, None, 0.0)
        weight, bias = self.parameters(layer, outputs)
        return _LoraLinear.apply(x, weight, bias, down, up, scale, known, *getattr(x, "factors", ()))


def recomputable(x: Tensor, recompute: Callable[..., Tensor], *factors: Tensor) -> Tensor:
    """Marks `x` as `recompute(*factors)`. A linear layer then saves the factors, which are kept anyway, and not `x`."""
    vars(x).update(recompute=recompute, factors=[factor.detach() for factor in factors])
    return x


class _LoraLinear(torch.autograd.Function):
    """Base and LoRA as one autograd node, with sums made in place. A `known` result is not computed again."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor | None,
        up: Tensor | None,
        scale: float,
        known: Tensor | None,
        *factors: Tensor,
    ) -> Tensor:
        narrow = None if down is None else cpu_matmul(x, down).mul_(scale)
        kept = (factors or [x]) if down is not None or weight.requires_grad else []
        ctx.save_for_backward(weight, down, up, narrow, *kept)
        ctx.scale, ctx.recompute, ctx.factors = scale, getattr(x, "recompute", None), len(factors)
        if known is not None:
            return known
        result = cpu_matmul(x, weight).contiguous()
        if narrow is not None and up is not None:
            result.addmm_(narrow, up.T)
        return result if bias is None else result.add_(bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, down, up, narrow, *kept = ctx.saved_tensors
        x: Any = ctx.recompute(*kept) if kept and ctx.recompute else next(iter(kept), None)
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grad, grad_down, grad_up = grad.contiguous(), None, None
        grad_x = cpu_matmul(grad, weight.T) if needs_x else None
        if down is not None:
            grad_narrow = cpu_matmul(grad, up.T).mul_(ctx.scale)
            grad_down, grad_up = cpu_matmul(grad_narrow.T, x.T), cpu_matmul(narrow.T, grad.T).T
            if grad_x is not None:
                grad_x.addmm_(grad_narrow, down)
        grad_weight, grad_bias = grad.T @ x if needs_weight else None, grad.sum(0) if needs_bias else None
        return grad_x, grad_weight, grad_bias, grad_down, grad_up, None, None, *[None] * ctx.factors
