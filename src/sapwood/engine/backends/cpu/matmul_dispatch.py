"""Chooses between our matmul kernel and torch's, by processor and shape and never by a timing, so that runs repeat."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from sapwood.engine.backends.cpu.kernels.compiling import FEATURES
from sapwood.engine.backends.cpu.kernels.matmul import FEW_ROWS, matmul

_KERNEL_IS_FASTEST = {
    torch.float32: "+avx2" in FEATURES,
    torch.bfloat16: "+avx2" in FEATURES and "+amx-bf16" not in FEATURES,
}
"""With many rows, torch's libraries use matrix units that the kernel doesn't: Intel's AMX, Apple's and Arm's."""


def takes_kernel(rows: int, dtype: torch.dtype) -> bool:
    return rows <= FEW_ROWS or _KERNEL_IS_FASTEST[dtype]


def cpu_matmul(
    x: Tensor,
    weight: Tensor,
    packed: Tensor | None = None,
    lora: tuple[Tensor, Tensor] | None = None,
    scale: float = 1.0,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """As `kernels.matmul.matmul`. torch rounds bf16 products, so the kernel makes all that are wanted in fp32."""
    if takes_kernel(x.shape[0], x.dtype) or dtype not in (None, x.dtype):
        return matmul(x, weight, packed, lora, scale, bias, residual, dtype)
    result = linear(x, weight)
    if lora:
        result.addmm_(lora[0], lora[1].T)
    if scale != 1:
        result.mul_(scale)
    for addend in bias, residual:
        if addend is not None:
            result.add_(addend)
    return result
