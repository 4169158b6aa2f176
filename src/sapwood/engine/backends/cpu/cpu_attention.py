"""`CpuAttention`: one pass's attention through the native kernel, with its gradient."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from sapwood.engine.backends.cpu.kernels.attention import BLOCK_ROWS, attend, plan_queries
from sapwood.engine.backends.cpu.kernels.attention_backward import attend_backward
from sapwood.engine.backends.generic.attention import AttentionKernel, AttentionSpec, sink_grads
from sapwood.engine.tree.prefix_tree import Branch


class CpuAttention:
    def __init__(self, branches: Sequence[Branch], fallback: Callable[[], AttentionKernel]) -> None:
        """`fallback` makes a kernel for layers with a soft cap, or whose values differ from their keys in size."""
        self.branches, self._fallback = branches, cache(fallback)
        self._blocks: dict[int, Tensor] = {}

    def blocks(self, size: int) -> Tensor:
        if size not in self._blocks:
            self._blocks[size] = plan_queries(self.branches, size)
        return self._blocks[size]

    def move_to(self, branches: Sequence[Branch]) -> None:
        """Plans as many branches of the same lengths in place, for a graph that has captured this kernel."""
        self.branches = branches
        for size, blocks in self._blocks.items():
            blocks.copy_(plan_queries(branches, size))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        if spec.softcap is not None or key.shape != value.shape or not query.dtype == key.dtype == value.dtype:
            return self._fallback()(query, key, value, spec)
        inputs = query.contiguous(), key.contiguous(), value.contiguous()
        sinks = None if spec.sinks is None else spec.sinks.float().contiguous()
        blocks = self.blocks(max(1, BLOCK_ROWS * key.shape[1] // query.shape[1]))
        if torch.is_grad_enabled():
            return _Attention.apply(*inputs, sinks, blocks, self, spec)
        return attend(*inputs, blocks, spec.scale, spec.window, sinks)[0]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        blocks: Tensor,
        owner: CpuAttention,
        spec: AttentionSpec,
    ) -> Tensor:
        output, log_sums = attend(query, key, value, blocks, spec.scale, spec.window, sinks)
        ctx.save_for_backward(sinks, query, key, value, output, log_sums)
        ctx.owner, ctx.spec = owner, spec
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (sinks, *saved), spec = ctx.saved_tensors, ctx.spec
        grads = attend_backward(grad.contiguous(), saved, ctx.owner.blocks(BLOCK_ROWS), spec.scale, spec.window)
        grad_sinks = sink_grads(grad, saved[3], saved[4], sinks).sum(0) if ctx.needs_input_grad[3] else None
        return *grads, grad_sinks, None, None, None
