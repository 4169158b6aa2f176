"""Gated DeltaNet, as in Qwen3.5 and Qwen3-Next. Padding has no decay and a `beta` of 0, so it changes no state."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sapwood.engine.backends.generic.recurrent.scan import Scan, chunk_size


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

    def recurrence(inputs: Sequence[Tensor], state: Tensor | None, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        *vectors, g, beta = inputs
        rule = partial(source.torch_chunk_gated_delta_rule, chunk_size=chunk_size(g, 64))
        if g.shape[1] == 1 and not torch.is_grad_enabled():
            rule = source.torch_recurrent_gated_delta_rule
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
        return rule(*vectors, g=g, beta=beta, initial_state=state, **options)

    return scan(recurrence, [x.flatten(0, 1) for x in (query, key, value, g, beta)]).unflatten(0, g.shape[:2]), None
