"""A batch's outputs as part of the caller's own graph, for a policy that makes its own loss from them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood.engine.scoring.datum import Datum, check_data
from sapwood.engine.scoring.score import Outputs
from sapwood.engine.trainer.passes import Passes
from sapwood.engine.tree.tensors import to_device


def differentiable(passes: Passes, data: Sequence[Datum]) -> Outputs:
    """Each output as [data, targets]. All but the last micro-batch are computed again in backward, to bound memory."""
    tensors = [*passes.weights.tensors.values(), *(passes.value_head or {}).values()]
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    return dict(zip(passes.names, _Walk.apply(passes, data, trains, *tensors), strict=True))


class _Walk(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, data: Sequence[Datum], trains: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.leaves = [x.detach().requires_grad_() for x in tensors]  # so that backward can return their gradients
        leaves = iter(ctx.leaves)
        weights = replace(passes.weights, tensors={name: next(leaves) for name in passes.weights.tensors})
        passes = replace(passes, weights=weights, value_head={name: next(leaves) for name in passes.value_head or ()})
        ctx.passes, ctx.scorer = passes, (scorer := passes.scorer(check_data(data, passes.plan.model)))
        for batch in scorer.schedule.forward:
            with passes.plan.running(batch, weights, trains and batch is scorer.schedule.forward[-1]):
                ctx.last = scorer.score(batch)
        places = np.stack([np.r_[scorer.spans[i]] for i in range(len(data))])
        ctx.places = to_device(places, passes.plan.model.device)
        return tuple(scorer.outputs[name][ctx.places] for name in passes.names)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        passes, scorer = ctx.passes, ctx.scorer
        for name, grad in zip(passes.names, grads, strict=True):
            scorer.set_grad(name, ctx.places, grad)
        batches = scorer.schedule.backward
        for batch in batches[[x is scorer.schedule.forward[-1] for x in batches].index(True) :]:
            with passes.plan.running(batch, passes.weights, True):
                scored = ctx.last if batch is scorer.schedule.forward[-1] else scorer.score(batch)
                if not batch.is_repeated:
                    scorer.backward(scored)
        found = [x.grad for x in ctx.leaves]
        del ctx.passes, ctx.scorer, ctx.last, ctx.leaves  # or they would last as long as the caller's loss
        return None, None, None, *found
