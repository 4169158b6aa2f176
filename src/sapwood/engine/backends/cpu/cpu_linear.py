"""Dense linear layers on a CPU: packed weights, LoRA within the base matmul, and few tensors saved for backward."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sapwood.engine.backends.cpu.matmul_dispatch import cpu_matmul, takes_kernel
from sapwood.engine.backends.cpu.packed_weights import PackedWeights
from sapwood.engine.model.linear import AdaptedLinear, Dense


class _Matrices(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    up: Tensor | None
    """LoRA's B. The A matrices of layers with one input are stacked."""
    packed: Tensor | None
    packed_transpose: Tensor | None


class CpuDense(Dense):
    def __init__(self, packed: PackedWeights, dtype: torch.dtype | None = None) -> None:
        """`dtype` is that of the results, if not the input's."""
        self.packed, self._dtype = packed, dtype

    def __call__(self, layer: AdaptedLinear, x: Tensor, outputs: Tensor | None = None) -> Tensor:
        if not (x.is_cpu and x.dtype == layer.weight.dtype and x.dtype in (torch.float32, torch.bfloat16)):
            return super().__call__(layer, x, outputs)
        return self.project([layer], x, outputs=outputs)[0]

    def project(
        self,
        layers: Sequence[AdaptedLinear],
        x: Tensor,
        residual: Tensor | None = None,
        outputs: Tensor | None = None,
        known: Sequence[Tensor] | None = None,
    ) -> Sequence[Tensor]:
        """The results of layers with one input, plus any `residual`. Those that are `known` are not computed again."""
        matrices, downs, scale = [], [], 1.0
        needs_transpose = x.requires_grad and takes_kernel(x.shape[0], x.dtype)
        for layer in layers:
            up = None
            if lora := layer.lora_for(outputs):
                down, up, scale = lora
                downs.append(down)
            packed = self.packed.of(layer, needs_transpose) if outputs is None else (None, None)
            matrices.append(_Matrices(*self.parameters(layer, outputs), up, *packed))
        stacked = torch.cat(downs) if len(downs) > 1 else next(iter(downs), None)
        if torch.is_grad_enabled():
            tensors = (tensor for own in matrices for tensor in own)
            return _Project.apply(x, residual, stacked, scale, self._dtype, known, *tensors)
        return known or _results(x, _narrow(x, stacked, scale), matrices, residual, self._dtype)


def recomputable(x: Tensor, recompute: Callable[..., Tensor], *factors: Tensor) -> Tensor:
    """Marks `x` as `recompute(*factors)`. A linear layer then saves the factors, which are kept anyway, and not `x`."""
    vars(x).update(recompute=recompute, factors=[factor.detach() for factor in factors])
    return x


def _narrow(x: Tensor, down: Tensor | None, scale: float) -> Tensor | None:
    """LoRA's down projection [rows, rank]."""
    return None if down is None else cpu_matmul(x, down, scale=scale)


def _columns(matrices: Sequence[_Matrices]) -> list[slice]:
    """Each layer's part of the stacked A matrices."""
    stops = [0, *accumulate(0 if own.up is None else own.up.shape[1] for own in matrices)]
    return list(map(slice, stops, stops[1:]))


def _results(
    x: Tensor, narrow: Any, matrices: Sequence[_Matrices], residual: Tensor | None, dtype: torch.dtype | None
) -> list[Tensor]:
    results = []
    for (weight, bias, up, packed, _), columns in zip(matrices, _columns(matrices), strict=True):
        lora = None if up is None else (narrow[:, columns], up)
        results.append(cpu_matmul(x, weight, packed, lora, 1.0, bias, residual, dtype))
    return results


def _grouped(tensors: Sequence[Any]) -> list[_Matrices]:
    return [_Matrices(*tensors[i : i + 5]) for i in range(0, len(tensors), 5)]


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        down: Tensor | None,
        scale: float,
        dtype: torch.dtype | None,
        known: Sequence[Tensor] | None,
        *tensors: Tensor | None,
    ) -> tuple[Tensor, ...]:
        matrices, narrow = _grouped(tensors), _narrow(x, down, scale)
        needs_input = down is not None or any(own.weight.requires_grad for own in matrices)
        kept = getattr(x, "factors", [x]) if needs_input else []
        ctx.save_for_backward(down, narrow, *tensors, *kept)
        ctx.scale, ctx.recompute, ctx.count = scale, getattr(x, "recompute", None), len(tensors)
        return tuple(known or _results(x, narrow, matrices, residual, dtype))

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        down, narrow, *saved = ctx.saved_tensors
        matrices, kept = _grouped(saved[: ctx.count]), saved[ctx.count :]
        x: Any = ctx.recompute(*kept) if kept and ctx.recompute else next(iter(kept), None)
        grad_x, grad_narrows, others = None, [], list[Tensor | None]()
        layers = zip(given, matrices, _columns(matrices), _grouped(ctx.needs_input_grad[6:]), strict=True)
        for grad, (weight, _, up, _, packed), columns, needs in layers:
            grad, lora, grad_up = grad.to(weight.dtype).contiguous(), None, None
            if up is not None:
                grad_narrows.append(cpu_matmul(grad, up.T, scale=ctx.scale))
                lora, grad_up = (grad_narrows[-1], down[columns].T), cpu_matmul(narrow[:, columns].T, grad.T).T
            if ctx.needs_input_grad[0]:
                grad_x = cpu_matmul(grad, weight.T, packed, lora, residual=grad_x)
            grad_weight = cpu_matmul(grad.T.contiguous(), x.T) if needs.weight else None
            others += grad_weight, grad.sum(0) if needs.bias else None, grad_up, None, None
        grad_down = cpu_matmul(torch.cat(grad_narrows, 1).T, x.T) if grad_narrows else None
        return grad_x, given[0] if ctx.needs_input_grad[1] else None, grad_down, None, None, None, *others
