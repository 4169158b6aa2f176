"""Logits in fp32 from half-precision weights, and log-probs that read those logits once in each direction."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import linear

from sapwood.engine.model.linear import AdaptedLinear, Dense

TILE = 4096


class Float32Head(Dense):
    """The LM head, without rounding its result. In bf16, a logit of 20 would be off by up to 0.06."""

    def __call__(self, layer: AdaptedLinear, x: Tensor, outputs: Tensor | None = None) -> Tensor:
        weight, bias = self.parameters(layer, outputs)
        logits = float32_matmul(x, weight)
        if lora := layer.lora_for(outputs):
            down, up, scale = lora
            logits = logits + float32_matmul(linear(x, down) * scale, up)
        return logits if bias is None else logits + bias


def float32_matmul(x: Tensor, weight: Tensor) -> Tensor:
    """x [rows, in] @ weight [out, in].T"""
    return linear(x, weight) if x.dtype == torch.float32 else _Float32Matmul.apply(x, weight)


class _Float32Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.mm(x, weight.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), (needs_x, needs_weight) = ctx.saved_tensors, ctx.needs_input_grad
        grad = grad.to(x.dtype)
        return grad @ weight if needs_x else None, grad.T @ x if needs_weight else None


def fused_pick(logits: Tensor, rows: Tensor, columns: Tensor, entropy: bool) -> Tensor:
    """A `Pick` that never makes the log-probs of the whole vocabulary."""
    logprobs, entropies = _LogSoftmaxAt.apply(logits.contiguous(), rows, columns)
    return torch.stack([logprobs, entropies[rows]], 1) if entropy else logprobs[:, None]


class _LogSoftmaxAt(torch.autograd.Function):
    """The log-probs at some cells of logits [rows, columns], and each row's entropy."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        log_sums, entropies = logits.new_empty(len(logits)), logits.new_empty(len(logits))
        row_statistics[(len(logits),)](logits, log_sums, entropies, logits.shape[1], TILE, num_warps=8)
        ctx.save_for_backward(logits, rows, columns, log_sums, entropies)
        return logits[rows, columns] - log_sums[rows], entropies

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_entropies: Tensor) -> tuple[Tensor, None, None]:
        logits, rows, columns, log_sums, entropies = ctx.saved_tensors
        (count, width), result = logits.shape, torch.empty_like(logits)
        grad_rows = torch.zeros_like(log_sums).index_add_(0, rows, grad)
        softmax_backward[(count, triton.cdiv(width, TILE))](
            logits, log_sums, entropies, grad_rows, grad_entropies.contiguous(), result, width, TILE, num_warps=8
        )
        result.view(-1).index_add_(0, rows * width + columns, grad)
        return result, None, None


@triton.jit
def row_statistics(
    logits: tl.tensor, log_sums: tl.tensor, entropies: tl.tensor, width: tl.tensor, TILE: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    best, total, moment = -1e30, 0.0, 0.0  # the sums of exp(x) and of x exp(x), where x is a logit less the best
    for begin in range(0, width, TILE):
        at = begin + tl.arange(0, TILE)
        x = tl.load(logits + row * width + at, at < width, -float("inf"))
        higher = tl.maximum(best, tl.max(x, 0))
        weights, decay = tl.exp(x - higher), tl.exp(best - higher)
        moment = (moment + total * (best - higher)) * decay + tl.sum(weights * tl.maximum(x - higher, -1e4), 0)
        best, total = higher, total * decay + tl.sum(weights, 0)
    tl.store(log_sums + row, best + tl.log(total))
    tl.store(entropies + row, tl.log(total) - moment / total)


@triton.jit
def softmax_backward(
    logits: tl.tensor,
    log_sums: tl.tensor,
    entropies: tl.tensor,
    grad_rows: tl.tensor,
    grad_entropies: tl.tensor,
    result: tl.tensor,
    width: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    logprobs = tl.load(logits + row * width + at, at < width, 0.0) - tl.load(log_sums + row)
    surprise = tl.maximum(logprobs, -1e4) + tl.load(entropies + row)  # a banned token would give 0 times infinity
    slope = tl.load(grad_rows + row) + tl.load(grad_entropies + row) * surprise
    tl.store(result + row * width + at, -tl.exp(logprobs) * slope, at < width)
