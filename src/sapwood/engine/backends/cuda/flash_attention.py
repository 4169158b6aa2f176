"""Tree attention for training and prefill, as torch's variable-length FlashAttention. `flash_plan` lays it out."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sapwood.engine.backends.cuda.flash_plan import FlashCall
from sapwood.engine.backends.generic.attention import AttentionSpec, add_sinks, sink_grads
from sapwood.engine.model.device import is_cuda
from sapwood.engine.tree.tensors import joined

# The public `varlen_attn` changes between versions of torch, and has no backward of its own to call.
_flash_forward = torch.ops.aten._flash_attention_forward.default
_flash_backward = torch.ops.aten._flash_attention_backward.default


class _Part(NamedTuple):
    """What one launch of the kernel takes besides the queries. `keys` is its place among those gathered."""

    keys: slice
    key: Tensor
    value: Tensor
    settings: tuple[Any, ...]
    options: dict[str, float]


def supports_flash(device: torch.device, dtype: torch.dtype, key_dim: int, value_dim: int, cap: float | None) -> bool:
    fits = dtype.itemsize == 2 and key_dim == value_dim and key_dim % 8 == 0 and key_dim <= 256 and cap is None
    return fits and is_cuda(device) and torch.cuda.get_device_capability(device) >= (8, 0)


def flash_attend(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, calls: Sequence[FlashCall]) -> Tensor:
    """query [nodes, heads, dim]; key and value [keys, kv_heads, dim]. Returns [nodes, heads, dim]."""
    return _FlashAttention.apply(query.contiguous(), key, value, spec.sinks, calls, spec)


def _parts(call: FlashCall, key: Tensor, value: Tensor, spec: AttentionSpec) -> Iterator[_Part]:
    """The call's own keys, and then any shared ones."""
    key, value, split = key.index_select(0, call.keys), value.index_select(0, call.keys), call.own_keys
    window = {} if spec.window is None else {"window_size_left": spec.window - 1, "window_size_right": 0}
    yield _Part(slice(split), key[:split], value[:split], (*call.own, 0.0, True), {"scale": spec.scale} | window)
    if call.shared:
        yield _Part(slice(split, None), key[split:], value[split:], (*call.shared, 0.0, False), {"scale": spec.scale})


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
        spec: AttentionSpec,
    ) -> Tensor:
        outputs, log_sums = [], []  # each log-sum-exp is [heads, queries]
        for call in calls:
            (output, log_sum, *rest), *shared = (
                _flash_forward(query[call.rows], part.key, part.value, *part.settings, False, **part.options)
                for part in _parts(call, key, value, spec)
            )
            for more, its_log_sum, *_ in shared:
                its_log_sum -= call.unshared
                # Both shares stay in fp32. The prompt's is often near 1, where bf16 would lose the other.
                own_share, its_share = torch.stack([log_sum, its_log_sum]).softmax(0).mT[..., None]
                output.mul_(own_share).addcmul_(more, its_share)
                log_sum = torch.logaddexp(log_sum, its_log_sum)
            if sinks is not None:
                add_sinks(output, log_sum.T, sinks)
            outputs.append(output)
            log_sums.append(log_sum)
        ctx.save_for_backward(query, key, value, sinks, output := joined(outputs), *log_sums)
        ctx.calls, ctx.spec, ctx.dropout_state = calls, spec, rest[:2]
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None, None, None]:
        """Given the output and log-sum-exp over all keys, the kernel's backward is right for any part of them."""
        query, key, value, sinks, output, *log_sums = ctx.saved_tensors
        grad, grad_queries = grad.contiguous(), list[Tensor]()
        # A shared key sums gradients from many branches, which half precision would round away.
        sums = key.new_zeros(2, *key.shape, dtype=torch.float32)
        for call, log_sum in zip(ctx.calls, log_sums, strict=True):
            gathered = sums.new_empty(2, len(call.keys), *key.shape[1:])
            for is_shared, part in enumerate(_parts(call, key, value, ctx.spec)):
                given = grad[call.rows], query[call.rows], part.key, part.value, output[call.rows]
                total = log_sum + call.unshared if is_shared else log_sum
                grad_q, gathered[0, part.keys], gathered[1, part.keys] = _flash_backward(
                    *given, total, *part.settings, *ctx.dropout_state, **part.options
                )
                grad_queries.append(grad_queries.pop().add_(grad_q) if is_shared else grad_q)
            sums.index_add_(1, call.keys, gathered)
        grad_sinks = (
            sink_grads(grad, output, torch.cat(log_sums, 1).T, sinks).sum(0) if ctx.needs_input_grad[3] else None
        )
        grad_key, grad_value = sums.to(key.dtype)
        return joined(grad_queries), grad_key, grad_value, grad_sinks, None, None
