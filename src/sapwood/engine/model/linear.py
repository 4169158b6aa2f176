"""The linear layer that the engine puts in a model: a shared base weight, plus whichever LoRA pair is in use."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from sapwood.engine.backends.cpu.matmul import product


def remakeable(x: Tensor, remake: Callable[..., Tensor], *factors: Tensor) -> Tensor:
    """Marks `x` as `remake(*factors)`. A layer then keeps those for backward, as something else already does."""
    vars(x).update(remake=remake, factors=[factor.detach() for factor in factors])
    return x


class _Adapted(torch.autograd.Function):
    """The whole layer as one node, whose sums are made in place. A `known` result is not computed again."""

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
        narrow = None if down is None else product(x, down).mul_(scale)
        kept = (factors or [x]) if down is not None or weight.requires_grad else []
        ctx.save_for_backward(weight, down, up, narrow, *kept)
        ctx.scale, ctx.remake, ctx.factors = scale, getattr(x, "remake", None), len(factors)
        if known is not None:
            return known
        result = product(x, weight).contiguous()
        if narrow is not None and up is not None:
            result.addmm_(narrow, up.T)
        return result if bias is None else result.add_(bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, down, up, narrow, *kept = ctx.saved_tensors
        x: Any = ctx.remake(*kept) if kept and ctx.remake else next(iter(kept), None)
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grad, grad_down, grad_up = grad.contiguous(), None, None
        grad_x = product(grad, weight.T) if needs_x else None
        if down is not None:
            grad_narrow = product(grad, up.T).mul_(ctx.scale)
            grad_down, grad_up = product(grad_narrow.T, x.T), product(narrow.T, grad.T).T
            if grad_x is not None:
                grad_x.addmm_(grad_narrow, down)
        grad_weight, grad_bias = grad.T @ x if needs_weight else None, grad.sum(0) if needs_bias else None
        return grad_x, grad_weight, grad_bias, grad_down, grad_up, None, None, *[None] * ctx.factors


class AdaptedLinear(nn.Module):
    """Takes the place, and the parameters, of an `nn.Linear`, or of a GPT-2 `Conv1D`, whose weight is transposed."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, original: Any, transposed: bool) -> None:
        super().__init__()
        self.register_parameter("weight", original.weight)
        self.register_parameter("bias", original.bias)
        self.transposed = transposed
        self.out_features, self.in_features = (self.weight.T if transposed else self.weight).shape
        self.lora: tuple[Tensor, Tensor, float] | None = None
        """A [rank, in], B [out, rank] and their scale."""

    def forward(self, x: Tensor, outputs: Tensor | None = None) -> Tensor:
        """`outputs` selects the only output features to compute. The result is contiguous, as models' code expects."""
        result = self.project(x.reshape(-1, self.in_features), outputs)
        return result[None].contiguous().view(*x.shape[:-1], result.shape[1])  # a 3-D copy transposes twice as fast

    def project(self, x: Tensor, outputs: Tensor | None = None, known: Tensor | None = None) -> Tensor:
        """x [rows, in], to a result in either layout. `known` is that result, where only its gradient is wanted."""
        weight, bias = self.weight.T if self.transposed else self.weight, self.bias
        down, up, scale = self.lora or (None, None, 0.0)
        if outputs is not None:
            weight, bias, up = (None if whole is None else whole[outputs] for whole in (weight, bias, up))  # type: ignore[assignment]
        if not (x.is_cpu and x.dtype == torch.float32):
            result = linear(x, weight, bias)
        elif torch.is_grad_enabled():
            return _Adapted.apply(x, weight, bias, down, up, scale, known, *getattr(x, "factors", ()))
        else:
            result = product(x, weight) if bias is None else product(x, weight).add_(bias)
        return result if down is None or up is None else result.addmm_(linear(x, down), up.T, alpha=scale)
