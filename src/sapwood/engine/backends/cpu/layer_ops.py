"""A Llama layer's operations on a CPU, each one kernel, with little saved for backward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sapwood.engine.backends.cpu.cpu_linear import CpuDense, recomputable
from sapwood.engine.backends.cpu.kernels.layers import rms_norm, rotate, swiglu, swiglu_backward
from sapwood.engine.backends.llama_forward import LayerOps, has_hooks
from sapwood.engine.model.linear import AdaptedLinear

Projector = Callable[[CpuDense, Sequence[AdaptedLinear], Tensor, Tensor | None], Sequence[Tensor]]
"""Stands in for `CpuDense.project`."""


def is_native(layer: AdaptedLinear) -> bool:
    return isinstance(layer.op, CpuDense) and not has_hooks(layer)


class CpuLayerOps(LayerOps):
    _projector: Projector | None = None

    @contextmanager
    def redirected(self, projector: Projector | None) -> Iterator[None]:
        self._projector = projector
        try:
            yield
        finally:
            self._projector = None

    def project(self, layers: Sequence[AdaptedLinear], x: Tensor, residual: Tensor | None = None) -> Sequence[Tensor]:
        if not all(map(is_native, layers)):
            return super().project(layers, x, residual)
        op: Any = layers[0].op
        return (self._projector or CpuDense.project)(op, layers, x, residual)

    def norm(self, norm: Any, x: Tensor) -> Tensor:
        x, eps = x.contiguous(), norm.variance_epsilon
        if not torch.is_grad_enabled():
            return rms_norm(x, norm.weight, eps)
        return recomputable(_Norm.apply(x, norm.weight, eps), partial(rms_norm, eps=eps), x, norm.weight)

    def rotate(self, norm: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x if norm is None else self.norm(norm, x)
        return (_Rotate.apply if torch.is_grad_enabled() else rotate)(x, cos, sin)

    def gate(self, gate: Tensor, up: Tensor) -> Tensor:
        gate, up = gate.contiguous(), up.contiguous()
        return recomputable(_Gate.apply(gate, up), swiglu, gate, up) if torch.is_grad_enabled() else swiglu(gate, up)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return rms_norm(x, weight, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, weight), grad_weight = ctx.saved_tensors, None
        if ctx.needs_input_grad[1]:
            grad_weight = rms_norm(x, torch.ones_like(weight), ctx.eps).mul_(grad).flatten(0, -2).sum(0)
        return rms_norm(x, weight, ctx.eps, grad.contiguous()), grad_weight, None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return rotate(grad.contiguous(), cos, sin, -1.0), None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return swiglu(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return swiglu_backward(gate, up, grad.contiguous())
