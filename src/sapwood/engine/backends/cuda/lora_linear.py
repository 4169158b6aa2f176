"""A frozen linear layer and its LoRA pair as one autograd node, whose backward is five matmuls and nothing else."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from sapwood.engine.backends.cuda.streams import is_capturing, side_by_side
from sapwood.engine.model.linear import AdaptedLinear, Dense


class FusedLora(Dense):
    def __call__(self, layer: AdaptedLinear, x: Tensor, outputs: Tensor | None = None) -> Tensor:
        lora = layer.lora_for(outputs)
        if lora and torch.is_grad_enabled():
            return LoraLinear.apply(x, *self.parameters(layer, outputs), *lora)
        if not (lora and is_capturing(x)):
            return super().__call__(layer, x, outputs)
        down, up, scale = lora
        result, narrow = side_by_side("lora", lambda: self.base(layer, x, outputs), [lambda: linear(x, down)])
        return result.addmm_(narrow, up.T, alpha=scale)


class LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        ctx.save_for_backward(x, weight, down, up, narrow := linear(x, down))
        ctx.scale = scale
        return linear(x, weight, bias).addmm_(narrow, up.T, alpha=scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None, Tensor, Tensor, None]:
        x, weight, down, up, narrow = ctx.saved_tensors
        grad_narrow = torch.empty_like(narrow).addmm_(grad, up, beta=0, alpha=ctx.scale)
        grad_up = torch.empty_like(up).addmm_(grad.T, narrow, beta=0, alpha=ctx.scale)
        grad_x = (grad @ weight).addmm_(grad_narrow, down) if ctx.needs_input_grad[0] else None
        return grad_x, None, None, grad_narrow.T @ x, grad_up, None
