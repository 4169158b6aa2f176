"""Tree attention for training and prefill, as torch's variable-length FlashAttention.

A branch already is one of that kernel's sequences: its queries are `path[start:]`, its keys are `path`, and the causal
mask is aligned at the bottom right. So a layer is two gathers and one call, whatever the tree's shape.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood.engine.backends.generic.attention import AttentionSpec, add_sinks, sink_grads
from sapwood.engine.model.device import is_cuda
from sapwood.engine.tree.prefix_tree import Branch
from sapwood.engine.tree.tensors import joined, to_device

MAX_GATHERED_KEYS = 2**15
"""Each branch gathers its ancestors' keys again. Past this many, the branches are split over several calls."""
# The public `varlen_attn` changes between versions of torch, and has no backward of its own to call.
_flash_forward = torch.ops.aten._flash_attention_forward.default
_flash_backward = torch.ops.aten._flash_attention_backward.default


def supports_flash(key: Tensor, value: Tensor, spec: AttentionSpec) -> bool:
    dim = key.shape[2]
    fits = key.dtype.itemsize == 2 and dim == value.shape[2] and dim % 8 == 0 and dim <= 256 and spec.softcap is None
    return fits and is_cuda(key.device) and torch.cuda.get_device_capability(key.device) >= (8, 0)


@dataclass(frozen=True)
class FlashCall:
    """One call of the kernel, for a run of branches."""

    rows: slice
    keys: Tensor
    """The branches' paths, concatenated."""
    lengths: tuple[Tensor, Tensor, int, int]
    """The cumulative numbers of queries and of keys, and then the most of each in one branch."""

    def inputs(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return query[self.rows], key.index_select(0, self.keys), value.index_select(0, self.keys)


def plan_calls(branches: Sequence[Branch], device: torch.device) -> list[FlashCall]:
    calls: list[FlashCall] = []
    for run in _runs(branches):
        counts = np.array([(0, 0), *((len(branch.path) - branch.start, len(branch.path)) for branch in run)])
        first, (queries, keys) = calls[-1].rows.stop if calls else 0, counts.max(0).tolist()
        offsets = (to_device(column.cumsum(dtype=np.int32), device) for column in counts.T)
        # Told that each branch has one query, the kernel takes a decoding path, which lays its results out differently.
        lengths = next(offsets), next(offsets), max(queries, 2), keys
        paths = to_device(np.concatenate([branch.path for branch in run]), device)
        calls.append(FlashCall(slice(first, first + int(counts[:, 0].sum())), paths, lengths))
    return calls


def _runs(branches: Sequence[Branch]) -> Iterator[Sequence[Branch]]:
    start = keys = 0
    for number, branch in enumerate(branches):
        if keys and keys + len(branch.path) > MAX_GATHERED_KEYS:
            yield branches[start:number]
            start, keys = number, 0
        keys += len(branch.path)
    yield branches[start:]


def flash_attend(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, calls: Sequence[FlashCall]) -> Tensor:
    """query [nodes, heads, dim]; key and value [keys, kv_heads, dim]. Returns [nodes, heads, dim]."""
    options: dict[str, float] = {"scale": spec.scale}
    if spec.window is not None:
        options |= {"window_size_left": spec.window - 1, "window_size_right": 0}
    return _FlashAttention.apply(query.contiguous(), key, value, spec.sinks, calls, options)


class _FlashAttention(torch.autograd.Function):
    """Backward gathers the keys again. Keeping them would hold a prompt's keys once for each reply."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        calls: Sequence[FlashCall],
        options: dict[str, float],
    ) -> Tensor:
        results = [
            _flash_forward(*call.inputs(query, key, value), *call.lengths, 0.0, True, False, **options)
            for call in calls
        ]
        if sinks is not None:
            for result in results:
                add_sinks(result[0], result[1].T, sinks)  # the log-sum-exp is [heads, queries]
        output = joined([result[0] for result in results])
        ctx.save_for_backward(query, key, value, sinks, output, *(result[1] for result in results))
        ctx.calls, ctx.options, ctx.dropout_state = calls, options, results[0][2:4]
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None, None, None]:
        query, key, value, sinks, output, *log_sums = ctx.saved_tensors
        grad, grad_queries = grad.contiguous(), []
        # A shared key sums gradients from many branches, which half precision would round away.
        grad_key, grad_value = (x.new_zeros(x.shape, dtype=torch.float32) for x in (key, value))
        for call, log_sum in zip(ctx.calls, log_sums, strict=True):
            given = grad[call.rows], *call.inputs(query, key, value), output[call.rows], log_sum, *call.lengths
            grad_q, grad_k, grad_v = _flash_backward(*given, 0.0, True, *ctx.dropout_state, **ctx.options)
            grad_queries.append(grad_q)
            grad_key.index_add_(0, call.keys, grad_k.float())
            grad_value.index_add_(0, call.keys, grad_v.float())
        grad_sinks = (
            sink_grads(grad, output, torch.cat(log_sums, 1).T, sinks).sum(0) if ctx.needs_input_grad[3] else None
        )
        return joined(grad_queries), grad_key.to(key.dtype), grad_value.to(value.dtype), grad_sinks, None, None
