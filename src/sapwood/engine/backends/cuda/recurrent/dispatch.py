"""Gives a recurrence its kernel, if it has one. The others keep `transformers`' own functions."""

from collections.abc import Sequence

from torch import Tensor

from sapwood.engine.backends.cuda.recurrent.convolution import CudaConvolution
from sapwood.engine.backends.cuda.recurrent.gated_delta import MAX_KEY_DIM, CudaDeltaRule
from sapwood.engine.backends.generic.recurrent.convolution import Convolution
from sapwood.engine.backends.generic.recurrent.gated_delta import GatedDeltaRule
from sapwood.engine.backends.generic.recurrent.scan import Recurrence


def kernel_for(recurrence: Recurrence, inputs: Sequence[Tensor]) -> CudaConvolution | CudaDeltaRule | None:
    match recurrence:
        case GatedDeltaRule(normalises=True) if inputs[0].shape[-1] <= MAX_KEY_DIM:
            return CudaDeltaRule()
        case Convolution(activation=None | "silu" | "swish", dilation=None | 1):
            return CudaConvolution(**vars(recurrence))
    return None


def step_in_place(recurrence: Recurrence, inputs: Sequence[Tensor], pool: Tensor, rows: Tensor) -> Tensor:
    """One token for each of these rows of the states `pool`. Each input, and the output, is [rows, ...]."""
    if isinstance(kernel := kernel_for(recurrence, inputs), CudaDeltaRule):
        return kernel.step(inputs, pool, rows)
    output, states = (kernel or recurrence)([x[:, None] for x in inputs], pool.index_select(0, rows), None)
    pool.index_copy_(0, rows, states)
    return output[:, 0]
