"""A short causal convolution, as in LFM2 and ahead of DeltaNet's and Mamba's scans. Its state is its last inputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sapwood.engine.backends.generic.recurrent.scan import Scan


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
    options = {"dilation": others["dilation"]} if "dilation" in others else {}
    reach = (weight.shape[-1] - 1) * options.get("dilation", 1)

    def recurrence(inputs: Sequence[Tensor], state: Tensor | None, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        (x,) = inputs
        full = torch.cat([x.new_zeros(len(x), reach, x.shape[2]) if state is None else state.to(x.dtype), x], 1)
        output = source.causal_conv1d_fn(full.mT, weight, bias, activation=activation, **options).mT[:, reach:]
        if lengths is None:
            return output, full[:, x.shape[1] :]
        last = lengths[:, None, None] + torch.arange(reach, device=x.device)[:, None]
        return output, full.gather(1, last.expand(-1, -1, x.shape[2]))

    return scan(recurrence, [hidden_states.mT.flatten(0, 1)]).unflatten(0, (len(hidden_states), -1)).mT
