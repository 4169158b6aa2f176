"""The linear layer that the engine puts in a model: a shared base operation, plus whichever LoRA pair is in use."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from sapwood.engine.model.quantization import four_bit_linear, is_packed
from sapwood.engine.model.weights import Adapter


class LinearOp(ABC):
    """A linear layer's implementation. It reads the parameters at each call, since full fine-tuning swaps them."""

    @abstractmethod
    def base(self, layer: "AdaptedLinear", x: Tensor, outputs: Tensor | None) -> Tensor:
        """x [rows, in] to a new tensor [rows, out], without LoRA. The weights may be stored in any form."""

    def __call__(self, layer: "AdaptedLinear", x: Tensor, outputs: Tensor | None = None) -> Tensor:
        result = self.base(layer, x, outputs)
        if not (lora := layer.lora_for(outputs)):
            return result
        down, up, scale = lora
        return result.addmm_(linear(x, down), up.T, alpha=scale)


class Dense(LinearOp):
    """The op for a plain weight matrix. A fast path that reads `weight` directly applies only to layers with it."""

    def parameters(self, layer: "AdaptedLinear", outputs: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """The matrix [out, in] and the bias."""
        weight, bias = layer.weight.T if layer.transposed else layer.weight, layer.bias
        return (weight, bias) if outputs is None else (weight[outputs], None if bias is None else bias[outputs])

    def base(self, layer: "AdaptedLinear", x: Tensor, outputs: Tensor | None) -> Tensor:
        return linear(x, *self.parameters(layer, outputs))


class FourBit(LinearOp):
    """The op for weights that bitsandbytes has packed."""

    def base(self, layer: "AdaptedLinear", x: Tensor, outputs: Tensor | None) -> Tensor:
        result = four_bit_linear(x, layer.weight, layer.bias)
        return result.clone() if outputs is None else result[:, outputs]  # it may be a view, and LoRA adds in place


BASE_OPS: dict[type, LinearOp] = {nn.Linear: Dense(), Conv1D: Dense()}
"""The kinds of unquantised layer that can take an adapter. A back end may swap an op for a faster one."""


def _base_op(layer: nn.Module) -> LinearOp | None:
    return FourBit() if is_packed(layer._parameters.get("weight")) else BASE_OPS.get(type(layer))


class AdaptedLinear(nn.Module):
    """Replaces a linear layer, and shares its parameters. GPT-2's `Conv1D` stores its weight transposed."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, name: str, original: Any, op: LinearOp, adapters: Mapping[str, Adapter]) -> None:
        """`adapters` are those in use, by layer name. The model keeps them up to date."""
        super().__init__()
        self.register_parameter("weight", original.weight)
        self.register_parameter("bias", original.bias)
        self.op, self.transposed = op, isinstance(original, Conv1D)
        sizes: Sequence[int] = self.weight.shape if self.transposed else (original.in_features, original.out_features)
        self.in_features, self.out_features = sizes
        self._name, self._adapters = name, adapters

    @property
    def lora(self) -> Adapter | None:
        return self._adapters.get(self._name)

    def lora_for(self, outputs: Tensor | None) -> Adapter | None:
        lora = self.lora
        return lora if lora is None or outputs is None else (lora[0], lora[1][outputs], lora[2])

    def forward(self, x: Tensor, outputs: Tensor | None = None) -> Tensor:
        """`outputs` selects the only output features to compute. The result is contiguous, as models' code expects."""
        result = self.op(self, x.reshape(-1, self.in_features), outputs)
        return result[None].contiguous().view(*x.shape[:-1], result.shape[1])  # a 3-D copy transposes twice as fast


def adapt_linears(module: nn.Module, adapters: Mapping[str, Adapter]) -> dict[str, AdaptedLinear]:
    layers = ((name, layer, _base_op(layer)) for name, layer in module.named_modules())
    adapted = {name: AdaptedLinear(name, layer, op, adapters) for name, layer, op in layers if op}
    for name, layer in adapted.items():
        module.set_submodule(name, layer)
    return adapted
