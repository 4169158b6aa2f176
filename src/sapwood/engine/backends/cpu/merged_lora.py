"""`MergedLora`: for long decoding, a copy of the layers with LoRA merged in, and Q, K, V and gate, up concatenated.

With few rows a step's time follows its number of matmuls, and this leaves 4 of a layer's 21.
"""

from typing import Any

import torch
from torch import Tensor

from sapwood.engine.backends.cpu.cpu_linear import Projector
from sapwood.engine.backends.cpu.matmul import cpu_matmul
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.linear import AdaptedLinear
from sapwood.engine.model.weights import Weights

MIN_PASSES = 8
"""A copy takes as long to make as it saves in about this many passes, so it waits for that many in a row."""


class MergedLora:
    """It holds one version of the weights, and only if that takes at most half of what the KV cache may."""

    def __init__(self, model: Model) -> None:
        self._groups = [group for layer in model.decoder.layers for group in _groups(layer)]
        self._fits = sum(x.weight.nbytes for group in self._groups for x in group) <= model.kv_cache_bytes / 2
        self.clear()

    def clear(self) -> None:
        self._key, self._passes = ("", 0), 0
        self._joined: dict[AdaptedLinear, tuple[Tensor, list[AdaptedLinear]]] = {}

    def projector(self, weights: Weights) -> Projector | None:
        """For the next pass, while the model is using these weights."""
        if self._key != weights.key:
            self.clear()
            self._key = weights.key
        self._passes += 1
        if not self._fits or self._passes <= MIN_PASSES:
            return None
        if not self._joined:
            self._joined = {group[0]: (_merged(group), group) for group in self._groups}
        results: dict[AdaptedLinear, Tensor] = {}

        def project(linear: AdaptedLinear, x: Tensor) -> Tensor:
            if linear in self._joined:
                matrix, group = self._joined[linear]
                parts = cpu_matmul(x, matrix).split_with_sizes([own.out_features for own in group], 1)
                results.update(zip(group, parts, strict=True))
            return results.pop(linear) if linear.bias is None else results.pop(linear) + linear.bias

        return project


def _groups(layer: Any) -> list[list[AdaptedLinear]]:
    """Those that take the same input, in the order that `llama_forward` asks for them."""
    attention, mlp = layer.self_attn, layer.mlp
    qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
    return [qkv, [attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]


def _merged(group: list[AdaptedLinear]) -> Tensor:
    matrix = torch.cat([linear.weight for linear in group])
    for linear, part in zip(group, matrix.split([linear.out_features for linear in group]), strict=True):
        if linear.lora:
            down, up, scale = linear.lora
            part.addmm_(up, down, alpha=scale)
    return matrix
