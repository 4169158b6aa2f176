"""The short causal convolution in Triton. It keeps channels last, which spares torch's transposes on either side."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sapwood.engine.backends.cuda.layer_kernels import is_trained
from sapwood.engine.backends.generic.recurrent.convolution import Convolution

TOKEN_TILE, CHANNEL_TILE = 8, 256


class CudaConvolution(Convolution):
    def convolve(self, full: Tensor) -> Tensor:
        if is_trained(self.weight):
            return super().convolve(full)
        return _Convolve.apply(full.contiguous(), self.weight.contiguous(), self.bias, self.activation is not None)


def _launch(x: Tensor, weight: Tensor, bias: Tensor | None, grad: Tensor | None, silu: bool, flipped: bool) -> Tensor:
    (segments, length, channels), taps = x.shape, weight.shape[1]
    result = x.new_empty(segments, length + (taps - 1 if flipped else 1 - taps), channels)
    rows = segments * result.shape[1]
    convolve[(triton.cdiv(rows, TOKEN_TILE), triton.cdiv(channels, CHANNEL_TILE))](
        x, weight, bias, grad, result, rows, result.shape[1], length, channels, taps, silu, flipped,
        TOKEN_TILE, CHANNEL_TILE,
    )  # fmt: skip
    return result


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, full: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        ctx.save_for_backward(full if silu else None, weight, bias)
        return _launch(full, weight, bias, None, silu, flipped=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (full, weight, bias), grad = ctx.saved_tensors, grad.contiguous()
        if full is not None:
            grad = _launch(full, weight, bias, grad, silu=True, flipped=False)
        return _launch(grad, weight, None, None, silu=False, flipped=True), None, None, None


@triton.jit(do_not_specialize=["rows", "result_length", "length"])
def convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    grad: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    result_length: tl.tensor,
    length: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    FLIPPED: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """With `grad`, it gives the gradient before SiLU. `FLIPPED` takes that back through the convolution."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    at = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH))[None]
    inside, first, time = (row < rows) & (at < CHANNELS), row // result_length * length, row % result_length
    y = tl.zeros([ROWS, WIDTH], tl.float32)
    for tap in tl.static_range(TAPS):
        source = time - tap if FLIPPED else time + tap
        exists = inside & (source >= 0) & (source < length)
        term = tl.load(x + (first + source).to(tl.int64) * CHANNELS + at, exists, 0.0).to(tl.float32)
        y += term * tl.load(weight + at * TAPS + tap, at < CHANNELS, 0.0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + at, at < CHANNELS, 0.0).to(tl.float32)
    place = row.to(tl.int64) * CHANNELS + at
    if SILU:
        s = tl.sigmoid(y)
        y = y * s if grad is None else tl.load(grad + place, inside, 0.0).to(tl.float32) * s * (1 + y * (1 - s))
    tl.store(result + place, y, inside)
