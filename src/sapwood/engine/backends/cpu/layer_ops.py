"""A Llama layer's elementwise work on a CPU: in place where it can be, and with little saved for backward."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from sapwood.engine.backends.cpu.cpu_linear import recomputable
from sapwood.engine.backends.cpu.matmul import FEW_ROWS


class CpuLayerOps:
    def lay_out(self, hidden: Tensor) -> Tensor:
        """Column-major is the layout that few-row matmuls return, and read fastest."""
        return hidden.T.contiguous().T if len(hidden) <= FEW_ROWS and not torch.is_grad_enabled() else hidden

    def norm(self, norm: Any, x: Tensor) -> Tensor:
        wide = x.detach().float()
        scale = torch.linalg.vecdot(wide, wide).div_(x.shape[-1]).add_(norm.variance_epsilon).rsqrt_()[..., None]
        factors = x, norm.weight, scale
        return recomputable(_Norm.apply(*factors), _scaled, *factors) if torch.is_grad_enabled() else _scaled(*factors)

    def rotate(self, norm: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x if norm is None else self.norm(norm, x)
        return (x * cos).addcmul_(x.roll(x.shape[-1] // 2, -1), sin)

    def gate(self, gate: Tensor, up: Tensor) -> Tensor:
        return recomputable(_Gate.apply(gate, up), _gate, gate, up) if torch.is_grad_enabled() else _gate(gate, up)


def _gate(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate).mul_(up)


def _scaled(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return (x * scale).to(x.dtype).mul_(weight)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, scale)
        return _scaled(x, weight, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        unit, grad_unit = x * scale, (grad * weight).float()
        along = torch.linalg.vecdot(unit, grad_unit)[..., None]
        grad_x = grad_unit.addcmul_(unit, along, value=-1 / x.shape[-1]).mul_(scale).to(x.dtype)
        return grad_x, (grad * unit).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _gate(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad, gate).mul_(up), silu(gate).mul_(grad)
