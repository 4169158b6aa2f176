"""Matmuls on an x86 CPU, each through whichever of oneDNN and MKL is faster at its shape.

The choice rests on the processor and the shape, never on a timing, so a run repeats exactly.
"""

import platform

import torch
from torch import Tensor
from torch.nn.functional import linear

_HAS_ONEDNN = (
    platform.machine().lower() in ("x86_64", "amd64")
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
MIN_MULTIPLICATIONS = 2**20
"""Below this many multiplications, oneDNN's set-up costs more than it saves."""
FEW_ROWS = 64
"""A library repacks its second operand in every call, so with up to this many rows it pays to swap the operands."""


def cpu_matmul(x: Tensor, weight: Tensor) -> Tensor:
    """x [rows, in] @ weight [out, in].T, with no gradient. With few rows, the result may be column-major."""
    if not (_HAS_ONEDNN and x.is_cpu and x.dtype == torch.float32 and len(x) * weight.numel() >= MIN_MULTIPLICATIONS):
        return linear(x, weight)
    multiply = _onednn if _suits_onednn(len(x), len(weight)) else linear
    return multiply(weight, x).T if len(x) <= FEW_ROWS and weight.is_contiguous() else multiply(x, weight)


def _suits_onednn(rows: int, outputs: int) -> bool:
    """`linear` goes to MKL, which is far slower on an AMD processor with AVX-512, and a tenth faster on one without.

    Without AVX-512, oneDNN still wins with very few rows, or few rows and many outputs. It gives threads outputs in
    blocks of 256, so it needs enough of them.
    """
    return _HAS_AVX512 or rows < 16 or outputs >= max(768, 16 * rows)


def _onednn(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")
