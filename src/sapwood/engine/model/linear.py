"""The linear layer that the engine puts in a model: a shared base operation, plus whichever LoRA pair is in use."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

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


BASE_OPS: dict[type, LinearOp] = {nn.Linear: Dense(), Conv1D: Dense()}
"""The kinds of layer that can take an adapter. A back end may swap an op for a faster one."""


class AdaptedLinear(nn.Module):
    """Replaces a layer in `BASE_OPS`, and shares its parameters. GPT-2's `Conv1D` stores its weight transposed."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, name: str, original: Any, adapters: Mapping[str, Adapter]) -> None:
        """`adapters` are those in use, by layer name. The model keeps them up to date."""
        super().__init__()
        self.register_parameter("weight", original.weight)
        self.register_parameter("bias", original.bias)
        self.op, self.transposed = BASE_OPS[type(original)], isinstance(original, Conv1D)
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
    layers = ((name, layer) for name, layer in module.named_modules() if type(layer) in BASE_OPS)
    adapted = {name: AdaptedLinear(name, layer, adapters) for name, layer in layers}
    for name, layer in adapted.items():
        module.set_submodule(name, layer)
    return adapted
