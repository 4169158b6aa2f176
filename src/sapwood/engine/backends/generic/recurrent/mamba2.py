"""Mamba 2, as in Nemotron-H and Granite 4."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from sapwood.engine.backends.generic.recurrent import scan as scans


def mamba2_chunk_scan(
    source: Any,
    scan: scans.Scan,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    return_final_states: bool = False,
    **others: Any,
) -> Tensor | tuple[Tensor, None]:
    """hidden_states, dt, B and C are [batch, length, ...]."""
    dt = dt if dt_bias is None else dt + dt_bias.to(dt.dtype)
    dt = (softplus(dt) if dt_softplus else dt).clamp(*dt_limit)  # before padding, so that padding takes no time step

    def recurrence(inputs: Sequence[Tensor], state: Tensor | None, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        x, dt, B, C = inputs
        size = scans.chunk_size(x, chunk_size)
        return source.mamba2_chunk_scan(x, dt, A, B, C, size, D=D, initial_states=state, return_final_states=True)

    output = scan(recurrence, [x.flatten(0, 1) for x in (hidden_states, dt, B, C)]).unflatten(0, dt.shape[:2])
    return (output, None) if return_final_states else output
