"""Runs a `transformers` decoder over a tree's nodes as one sequence, with our attention in place of its own."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from sapwood.engine.backends.generic.attention import AttentionKernel, AttentionSpec
from sapwood.engine.tree.layer_states import LayerStates

_NAME = "sapwood_tree"


@dataclass(frozen=True)
class _Window:
    """Stands where `transformers` passes a layer its mask, which is all that tells some layers their window."""

    size: int | None

    def __getitem__(self, index: object) -> "_Window":
        """Some layers trim their mask to their keys."""
        return self


@dataclass(frozen=True)
class TreePass:
    """One forward pass. It reaches each layer's attention as the keyword `sapwood_pass`."""

    kernel: AttentionKernel
    states: LayerStates | None
    _visits: Counter[nn.Module] = field(default_factory=Counter)
    """Some models, such as DiffLlama, attend twice in a layer. Each visit has its own state."""

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        if self.states is not None:
            key, value = self.states.extend((layer, self._visits[layer]), key, value)
            self._visits[layer] += 1
        return self.kernel(query, key, value, spec)

    def run(self, decoder: nn.Module, inputs: Mapping[str, Tensor], positions: Tensor) -> Tensor:
        """`inputs` are the nodes' ids or embeddings, and `positions` [1, nodes] their depths."""
        mask = torch.ones_like(positions)  # without one, falling positions are read as packed sequences
        output = decoder(**inputs, position_ids=positions, attention_mask=mask, use_cache=False, sapwood_pass=self)
        return output.last_hidden_state[0]


def use_tree_attention(module: Any) -> None:
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _mask)
    module.set_attn_implementation(_NAME)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Window,
    *,
    sapwood_pass: TreePass,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """query, key and value are [1, heads, nodes, dim]. Returns [1, nodes, heads, dim]."""
    if others.get("s_aux") is not None or others.get("position_bias") is not None:
        raise NotImplementedError("its attention has sinks or a position bias")
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    spec = AttentionSpec(query.shape[-1] ** -0.5 if scaling is None else scaling, attention_mask.size, softcap)
    return sapwood_pass.attend(module, query, key, value, spec)[None], None


def _mask(*, local_size: int | None = None, **others: Any) -> _Window:
    return _Window(local_size)
