"""Tensor parallelism's collectives, with their gradients. Every rank goes on to compute the same loss."""

from typing import Any

import torch
from torch import Tensor

from sapwood.engine.model.linear import AdaptedLinear, LinearOp
from sapwood.engine.parallel.process_group import ProcessGroup


class SumGradients(torch.autograd.Function):
    """For the input of a split layer: each rank finds only a part of its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.group.all_reduce(grad.clone(memory_format=torch.contiguous_format)), None


class SumValues(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup) -> Tensor:
        return group.all_reduce(x.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _JoinColumns(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup) -> Tensor:
        ctx.share = group.share
        return torch.cat(group.all_gather(x.contiguous()), 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.chunk(ctx.share.count, 1)[ctx.share.index].contiguous(), None


class VocabularyParallel(LinearOp):
    """An LM head whose rows the ranks divide evenly. Logits are made a chunk at a time, so they are gathered whole."""

    def __init__(self, local: LinearOp, group: ProcessGroup) -> None:
        self._local, self._group = local, group

    def base(self, layer: AdaptedLinear, x: Tensor, outputs: Tensor | None) -> Tensor:
        return self._joined(self._local.base(layer, SumGradients.apply(x, self._group), None), outputs)

    def __call__(self, layer: AdaptedLinear, x: Tensor, outputs: Tensor | None = None) -> Tensor:
        return self._joined(self._local(layer, SumGradients.apply(x, self._group)), outputs)

    def _joined(self, own: Tensor, outputs: Tensor | None) -> Tensor:
        logits = _JoinColumns.apply(own, self._group)
        return logits if outputs is None else logits[:, outputs]
