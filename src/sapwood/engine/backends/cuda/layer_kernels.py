"""A Llama layer's elementwise work in Triton: RMSNorm, RoPE and SwiGLU. Each reads and writes its tensors once."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import rms_norm

from sapwood.engine.backends.cuda.streams import is_capturing, side_by_side
from sapwood.engine.backends.llama_forward import LayerOps
from sapwood.engine.model.linear import AdaptedLinear

TILE = 2048
"""The elements that one program takes, unless a single row has more."""


class CudaLayerOps(LayerOps):
    def project(self, layers: Sequence[AdaptedLinear], x: Tensor, residual: Tensor | None = None) -> Sequence[Tensor]:
        if residual is not None or not is_capturing(x):
            return super().project(layers, x, residual)
        first, *others = (partial(layer, x) for layer in layers)
        return side_by_side("project", first, others)

    def norm(self, norm: Any, x: Tensor) -> Tensor:
        return fused_norm(x, norm.weight, norm.variance_epsilon)

    def rotate(self, norm: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if norm is not None and not is_trained(norm.weight):
            return _NormRope.apply(x.contiguous(), norm.weight, norm.variance_epsilon, cos, sin)
        return _NormRope.apply((x if norm is None else self.norm(norm, x)).contiguous(), None, 0.0, cos, sin)

    def gate(self, gate: Tensor, up: Tensor) -> Tensor:
        return fused_gate(gate, up)


def fused_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm over the last dim."""
    if is_trained(weight):
        return rms_norm(x.to(weight.dtype), weight.shape, weight, eps).to(x.dtype)
    return _NormRope.apply(x.contiguous(), weight, eps, None, None)


def fused_gate(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up"""
    return _SwiGlu.apply(gate.contiguous(), up.contiguous())


def is_trained(weight: Tensor) -> bool:
    """The kernels give a norm's or a convolution's weight no gradient, so one that needs it keeps torch's code."""
    return weight.requires_grad and torch.is_grad_enabled()


def _launch_by_rows(kernel: Any, x: Tensor, eps: float, *tensors: Tensor | None) -> Tensor:
    """`tensors` end with RoPE's angles. If there are any, x is [nodes, heads, dim]."""
    dim, result = x.shape[-1], torch.empty_like(x)
    rows, width = x.numel() // dim, triton.next_power_of_2(dim)
    tile, heads = max(1, TILE // width), 1 if tensors[-1] is None else rows // len(x)
    kernel[(triton.cdiv(rows, tile),)](
        x, *tensors, result, rows, eps, heads, dim, width, tile, num_warps=min(16, tile * width // 512)
    )
    return result


class _NormRope(torch.autograd.Function):
    """RMSNorm if there is a weight, and then RoPE if there are angles. `sin` has its first half negated."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, eps: float, cos: Tensor | None, sin: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(None if weight is None else x, weight, cos, sin)
        ctx.eps = eps
        return _launch_by_rows(norm_rope, x, eps, weight, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        grad_x = _launch_by_rows(norm_rope_backward, grad.contiguous(), ctx.eps, *ctx.saved_tensors)
        return grad_x, None, None, None, None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        result = torch.empty_like(gate)
        swiglu[(triton.cdiv(gate.numel(), TILE),)](gate, up, result, gate.numel(), TILE)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grads = torch.empty_like(gate), torch.empty_like(up)
        swiglu_backward[(triton.cdiv(gate.numel(), TILE),)](grad.contiguous(), gate, up, *grads, gate.numel(), TILE)
        return grads


@triton.jit
def _load(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def norm_rope(
    x: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, at = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, WIDTH)[None]
    inside = (row < rows) & (at < DIM)
    y = _load(x + row * DIM + at, inside)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(y * y, 1) / DIM + eps)[:, None]
        y = y * scale * _load(weight + at, at < DIM)
    if cos is not None:
        angle, opposite = row // HEADS * DIM + at, (at + DIM // 2) % DIM
        partner = _load(x + row * DIM + opposite, inside)
        if weight is not None:
            partner = partner * scale * _load(weight + opposite, at < DIM)
        y = y * _load(cos + angle, inside) + partner * _load(sin + angle, inside)
    tl.store(result + row * DIM + at, y, inside)


@triton.jit(do_not_specialize=["rows"])
def norm_rope_backward(
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, at = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, WIDTH)[None]
    inside = (row < rows) & (at < DIM)
    g = _load(grad + row * DIM + at, inside)
    if cos is not None:
        angles, opposite = row // HEADS * DIM, (at + DIM // 2) % DIM
        partner = _load(grad + row * DIM + opposite, inside) * _load(sin + angles + opposite, inside)
        g = g * _load(cos + angles + at, inside) + partner
    if weight is not None:
        y, g = _load(x + row * DIM + at, inside), g * _load(weight + at, at < DIM)
        scale = tl.rsqrt(tl.sum(y * y, 1) / DIM + eps)[:, None]
        unit = y * scale
        g = (g - unit * (tl.sum(unit * g, 1) / DIM)[:, None]) * scale
    tl.store(result + row * DIM + at, g, inside)


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor, result: tl.tensor, size: tl.tensor, TILE: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    g = _load(gate + at, at < size)
    tl.store(result + at, g * tl.sigmoid(g) * _load(up + at, at < size), at < size)


@triton.jit
def swiglu_backward(
    grad: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    grad_gate: tl.tensor,
    grad_up: tl.tensor,
    size: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    outer, g = _load(grad + at, at < size), _load(gate + at, at < size)
    s = tl.sigmoid(g)
    tl.store(grad_gate + at, outer * _load(up + at, at < size) * s * (1 + g * (1 - s)), at < size)
    tl.store(grad_up + at, outer * g * s, at < size)
