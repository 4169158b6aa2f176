"""`MergedLora`: for long decoding, a copy of the layers with LoRA merged in, and Q, K, V and gate, up concatenated.

With few rows, a step's time depends on its number of matmuls. This cuts them from 21 per layer to 4.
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
"""Merging costs about what it saves in this many passes, so it starts after this many in a row on the same weights."""


class MergedLora:
    """Holds one merged weight version, and only if that fits in half of the KV cache's memory limit."""

    def __init__(self, model: Model) -> None:
        self._groups = [group for layer in model.decoder.layers for group in _groups(layer)]
        self._fits = sum(x.weight.nbytes for group in self._groups for x in group) <= model.kv_cache_bytes / 2
        self.clear()

    def clear(self) -> None:
        self._key, self._passes = ("", 0), 0
        self._merged_groups: dict[AdaptedLinear, tuple[Tensor, list[AdaptedLinear]]] = {}

    def projector(self, weights: Weights) -> Projector | None:
        """The merged projector for the next pass, or None if not merging. `weights` must be the active weights."""
        if self._key != weights.key:
            self.clear()
            self._key = weights.key
        self._passes += 1
        if not self._fits or self._passes <= MIN_PASSES:
            return None
        if not self._merged_groups:
            self._merged_groups = {group[0]: (_merged(group), group) for group in self._groups}
        results: dict[AdaptedLinear, Tensor] = {}

        def project(linear: AdaptedLinear, x: Tensor) -> Tensor:
            if linear in self._merged_groups:
                matrix, group = self._merged_groups[linear]
                parts = cpu_matmul(x, matrix).split_with_sizes([own.out_features for own in group], 1)
                results.update(zip(group, parts, strict=True))
            return results.pop(linear) if linear.bias is None else results.pop(linear) + linear.bias

        return project


def _groups(layer: Any) -> list[list[AdaptedLinear]]:
    """A layer's linears, grouped by shared input, in the order that `llama_forward` calls them."""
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
