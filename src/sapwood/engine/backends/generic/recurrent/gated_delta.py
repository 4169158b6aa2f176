"""Gated DeltaNet, as in Qwen3.5 and Qwen3-Next. Padding has no decay and a `beta` of 0, so it changes no state."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sapwood.engine.backends.generic.recurrent.scan import Scan, chunk_size


@dataclass(frozen=True)
class GatedDeltaRule:
    """A `Recurrence` on queries, keys, values, `g` (the log of the decay) and `beta`."""

    source: Any
    normalises: bool
    """Whether queries and keys are first scaled to unit length."""

    def __call__(self, inputs: Sequence[Tensor], state: Tensor | None, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        *vectors, g, beta = inputs
        rule = partial(self.source.torch_chunk_gated_delta_rule, chunk_size=chunk_size(g, 64))
        if g.shape[1] == 1 and not torch.is_grad_enabled():
            rule = self.source.torch_recurrent_gated_delta_rule
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": self.normalises}
        return rule(*vectors, g=g, beta=beta, initial_state=state, **options)


def torch_chunk_gated_delta_rule(
    source: Any,
    scan: Scan,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **others: Any,
) -> tuple[Tensor, None]:
    """Each tensor is [batch, length, heads, ...]. Despite its name, `transformers`' function uses FLA if it can."""
    inputs = [x.flatten(0, 1) for x in (query, key, value, g, beta)]
    return scan(GatedDeltaRule(source, use_qk_l2norm_in_kernel), inputs).unflatten(0, g.shape[:2]), None
