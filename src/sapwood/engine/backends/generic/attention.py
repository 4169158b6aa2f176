"""Attention over a prefix tree, for the trainer and the sampler alike: one fused kernel for each block."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from sapwood.engine.backends.generic.blocks import Block

FEW_QUERIES = 16
_CUDA_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""cuDNN's kernel is left out: it builds a plan for each new shape, and a tree's blocks hardly ever repeat a shape."""
# Called directly, the CPU kernel returns the log-sum-exp, so backward needs no second forward.
_cpu_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_cpu_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


@dataclass(frozen=True)
class AttentionSpec:
    """How one layer attends."""

    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None = None
    """[heads]: the score of one more key, which has no value. gpt-oss learns these."""


AttentionKernel = Callable[[Tensor, Tensor, Tensor, AttentionSpec], Tensor]
"""Attention for the branches of one pass, in any layer. Its shapes are those of `attend`."""


def attend(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, blocks: Sequence[Block]) -> Tensor:
    """query [nodes, heads, dim]; key and value [keys, kv_heads, dim]. Returns [nodes, heads, dim]."""
    if torch.is_grad_enabled():
        return _TreeAttention.apply(query, key, value, spec.sinks, blocks, spec)
    return _forward(query, key, value, blocks, spec)[0]


def add_sinks(output: Tensor, log_sums: Tensor, sinks: Tensor) -> None:
    """Turns attention's output [..., dim] and log-sum-exp [...] into those with sinks, in place.

    A kernel's backward then needs no change: from these two, it gives the gradients of attention with sinks.
    """
    output.mul_((log_sums - sinks).sigmoid()[..., None])
    log_sums.copy_(torch.logaddexp(log_sums, sinks.to(log_sums.dtype)))


def sink_grads(grad: Tensor, output: Tensor, log_sums: Tensor, sinks: Tensor) -> Tensor:
    """What each query adds to its sink's gradient, given the results of `add_sinks`."""
    return -(sinks - log_sums).exp() * torch.linalg.vecdot(grad.float(), output.float())


class _Gathered:
    """A block's tensors as a kernel takes them, [lanes, heads, queries or keys, dim].

    Query heads that share a key head are folded into its queries, so the keys are read once and never repeated. The
    CPU kernel handles grouped-query attention itself, so there they are folded only when the queries are few.
    """

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, block: Block, spec: AttentionSpec) -> None:
        block = block.within(spec.window)
        self._block, self._spec, self.keys = block, spec, block.keys.flatten()
        self.is_direct = query.is_cpu and spec.softcap is None and key.shape[2] == value.shape[2]
        is_folded = not self.is_direct or block.visible.shape[1] <= FEW_QUERIES
        self._fold = query.shape[1] // key.shape[1] if is_folded else 1
        self.query, self.bias = self.rows(query), block.bias(spec.window, self._fold, query.dtype)
        self.key, self.value = (
            x.index_select(0, self.keys).unflatten(0, block.keys.shape).transpose(1, 2) for x in (key, value)
        )
        self.sinks = None
        if spec.sinks is not None:
            self.sinks = self.rows(spec.sinks.detach().float()[:, None].expand(len(query), -1, 1))

    def rows(self, nodes: Tensor) -> Tensor:
        own = nodes[self._block.rows].contiguous()
        own = own.view(*self._block.visible.shape[:2], -1, self._fold, nodes.shape[2])
        return own.transpose(1, 2).flatten(2, 3)

    def nodes(self, rows: Tensor) -> Tensor:
        """The inverse of `rows`."""
        return rows.unflatten(2, (-1, self._fold)).transpose(1, 2).flatten(0, 1).flatten(1, 2)

    def output(self) -> Tensor:
        scale, cap = self._spec.scale, self._spec.softcap
        if cap is not None or self.sinks is not None:
            products = self.query @ self.key.mT
            scores = (products * scale if cap is None else (products * (scale / cap)).tanh() * cap) + self.bias
            scores = scores if self.sinks is None else torch.cat([scores, self.sinks], -1)
            return scores.softmax(-1, torch.float32)[..., : products.shape[-1]].to(self.value.dtype) @ self.value
        with sdpa_kernel(_CUDA_KERNELS) if self.query.is_cuda else nullcontext():
            return scaled_dot_product_attention(self.query, self.key, self.value, attn_mask=self.bias, scale=scale)


def _forward(
    query: Tensor, key: Tensor, value: Tensor, blocks: Sequence[Block], spec: AttentionSpec
) -> tuple[Tensor, list[Tensor | None]]:
    outputs, sums = [], []
    for block in blocks:
        own = _Gathered(query, key, value, block, spec)
        if own.is_direct:
            output, total = _cpu_forward(own.query, own.key, own.value, attn_mask=own.bias, scale=spec.scale)
            if own.sinks is not None:
                add_sinks(output, total, own.sinks[..., 0])
        else:
            output, total = own.output(), None
        outputs.append(own.nodes(output))
        sums.append(total)
    return torch.cat(outputs), sums


class _TreeAttention(torch.autograd.Function):
    """Backward gathers each block's keys again. Keeping them would take memory quadratic in the prompt's length."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        blocks: Sequence[Block],
        spec: AttentionSpec,
    ) -> Tensor:
        output, sums = _forward(query, key, value, blocks, spec)
        ctx.save_for_backward(query, key, value, output, *sums)
        ctx.blocks, ctx.spec = blocks, spec
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None, None, None]:
        query, key, value, output, *sums = ctx.saved_tensors
        grad_query = torch.empty_like(query)
        # A shared key sums gradients from many blocks, which half precision would round away.
        wide = torch.promote_types(key.dtype, torch.float32)
        grad_key, grad_value = (torch.zeros(x.shape, dtype=wide, device=x.device) for x in (key, value))
        grad_sinks = query.new_zeros(query.shape[1], dtype=wide) if ctx.needs_input_grad[3] else None
        for block, total in zip(ctx.blocks, sums, strict=True):
            own = _Gathered(query, key, value, block, ctx.spec)
            inputs = own.query, own.key, own.value
            if own.is_direct:
                given = own.rows(grad), *inputs, own.rows(output), total, 0.0, False
                grad_q, grad_k, grad_v = _cpu_backward(*given, attn_mask=own.bias, scale=ctx.spec.scale)
                if own.sinks is not None:
                    of_sinks = [sink_grads(given[0], given[4], total, own.sinks[..., 0])[..., None]]
            else:
                own.query, own.key, own.value = leaves = [x.detach().requires_grad_() for x in inputs]
                leaves += [] if own.sinks is None else [own.sinks.requires_grad_()]
                with torch.enable_grad():
                    grad_q, grad_k, grad_v, *of_sinks = torch.autograd.grad(own.output(), leaves, own.rows(grad))
            if grad_sinks is not None:
                grad_sinks += own.nodes(of_sinks[0]).sum((0, 2))
            grad_query[block.rows] = own.nodes(grad_q)
            for summed, part in (grad_key, grad_k), (grad_value, grad_v):
                rows = part.transpose(1, 2).flatten(0, 1).flatten(1).to(wide)
                summed.flatten(1).index_add_(0, own.keys, rows)
        return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype), grad_sinks, None, None
