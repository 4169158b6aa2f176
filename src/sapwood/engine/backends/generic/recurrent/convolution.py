"""A short causal convolution, as in LFM2 and ahead of DeltaNet's and Mamba's scans. Its state is its last inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sapwood.engine.backends.generic.recurrent.scan import Scan


@dataclass(frozen=True)
class Convolution:
    """A `Recurrence` on one input [segments, length, channels]."""

    source: Any
    weight: Tensor
    """[channels, taps]"""
    bias: Tensor | None
    activation: str | None
    dilation: int | None = None

    @property
    def reach(self) -> int:
        """How many earlier inputs an output depends on."""
        return (self.weight.shape[-1] - 1) * (self.dilation or 1)

    def __call__(self, inputs: Sequence[Tensor], state: Tensor | None, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        (x,) = inputs
        full = torch.cat([x.new_zeros(len(x), self.reach, x.shape[2]) if state is None else state.to(x.dtype), x], 1)
        if lengths is None:
            return self.convolve(full), full[:, x.shape[1] :]
        last = lengths[:, None, None] + torch.arange(self.reach, device=x.device)[:, None]
        return self.convolve(full), full.gather(1, last.expand(-1, -1, x.shape[2]))

    def convolve(self, full: Tensor) -> Tensor:
        """The outputs at all but the first `reach` inputs."""
        options = {"activation": self.activation} | ({"dilation": self.dilation} if self.dilation else {})
        return self.source.causal_conv1d_fn(full.mT, self.weight, self.bias, **options).mT[:, self.reach :]


def causal_conv1d_fn(
    source: Any,
    scan: Scan,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **others: Any,
) -> Tensor:
    """hidden_states [batch, channels, length], where batch and length together count the nodes."""
    recurrence = Convolution(source, weight, bias, activation, others.get("dilation"))
    return scan(recurrence, [hidden_states.mT.flatten(0, 1)]).unflatten(0, (len(hidden_states), -1)).mT
