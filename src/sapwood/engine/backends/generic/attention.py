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


def _is_direct(key: Tensor, value: Tensor, spec: AttentionSpec) -> bool:
    return key.is_cpu and spec.softcap is None and key.shape[2] == value.shape[2]


def _parts(block: Block, key: Tensor, value: Tensor, spec: AttentionSpec) -> list[Block]:
    """Parts are merged by their log-sum-exp, which only the direct kernel gives. A window bounds the keys itself."""
    return block.parts if _is_direct(key, value, spec) and spec.window is None else [block]


class _Gathered:
    """A block's tensors as a kernel takes them, [1, heads, queries or keys, dim].

    Query heads that share a key head are folded into its queries, so the keys are read once and never repeated. The
    CPU kernel handles grouped-query attention itself, so there they are folded only when the queries are few.
    """

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, block: Block, spec: AttentionSpec) -> None:
        block = block.within(spec.window)
        self._block, self._spec, self.keys = block, spec, block.keys.flatten()
        is_folded = not _is_direct(key, value, spec) or block.visible.shape[1] <= FEW_QUERIES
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

    def direct_output(self) -> tuple[Tensor, Any]:
        return _cpu_forward(self.query, self.key, self.value, attn_mask=self.bias, scale=self._spec.scale)

    def output(self) -> Tensor:
        scale, cap = self._spec.scale, self._spec.softcap
        if cap is not None or self.sinks is not None:
            products = self.query @ self.key.mT
            scores = (products * scale if cap is None else (products * (scale / cap)).tanh() * cap) + self.bias
            scores = scores if self.sinks is None else torch.cat([scores, self.sinks], -1)
            return scores.softmax(-1, torch.float32)[..., : products.shape[-1]].to(self.value.dtype) @ self.value
        with sdpa_kernel(_CUDA_KERNELS) if self.query.is_cuda else nullcontext():
            return scaled_dot_product_attention(self.query, self.key, self.value, attn_mask=self.bias, scale=scale)

    def grads(self, grad: Tensor, output: Tensor, log_sums: Tensor | None) -> Sequence[Tensor]:
        """The gradients of the queries, keys, values and any sinks. `log_sums` cover all of a block's parts."""
        inputs = self.query, self.key, self.value
        if log_sums is not None:
            grads = _cpu_backward(
                grad, *inputs, output, log_sums, 0.0, False, attn_mask=self.bias, scale=self._spec.scale
            )
            return (
                grads
                if self.sinks is None
                else (*grads, sink_grads(grad, output, log_sums, self.sinks[..., 0])[..., None])
            )
        self.query, self.key, self.value = leaves = [x.detach().requires_grad_() for x in inputs]
        leaves += [] if self.sinks is None else [self.sinks.requires_grad_()]
        with torch.enable_grad():
            return torch.autograd.grad(self.output(), leaves, grad)


def _forward(
    query: Tensor, key: Tensor, value: Tensor, blocks: Sequence[Block], spec: AttentionSpec
) -> tuple[Tensor, list[Tensor | None]]:
    outputs, sums = [], []
    for block in blocks:
        first, *others = _parts(block, key, value, spec)
        own = _Gathered(query, key, value, first, spec)
        if _is_direct(key, value, spec):
            output, total = own.direct_output()
            for part in others:
                more, its_total = _Gathered(query, key, value, part, spec).direct_output()
                add_sinks(output := output.float(), total, its_total)  # to the keys so far, the others act as a sink
                output.addcmul_(more, (its_total - total).exp()[..., None])
            if own.sinks is not None:
                add_sinks(output, total, own.sinks[..., 0])
        else:
            output, total = own.output(), None
        outputs.append(own.nodes(output.to(query.dtype)))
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
            grad_rows: Any = None
            for part in _parts(block, key, value, ctx.spec):
                own = _Gathered(query, key, value, part, ctx.spec)
                grad_q, grad_k, grad_v, *of_sinks = own.grads(own.rows(grad), own.rows(output), total)
                grad_rows = grad_q if grad_rows is None else grad_rows.to(wide) + grad_q
                for summed, own_grad in (grad_key, grad_k), (grad_value, grad_v):
                    summed.flatten(1).index_add_(
                        0, own.keys, own_grad.transpose(1, 2).flatten(0, 1).flatten(1).to(wide)
                    )
            grad_query[block.rows] = own.nodes(grad_rows)
            if grad_sinks is not None:
                grad_sinks += own.nodes(of_sinks[0]).sum((0, 2))
        return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype), grad_sinks, None, None
