"""Runs a `transformers` decoder over a tree, as one sequence whose positions are the nodes' depths."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from sapwood.engine.backends.generic.attention import Rule, attend
from sapwood.engine.backends.generic.blocks import Block, plan_blocks
from sapwood.engine.model.linear import AdaptedLinear
from sapwood.engine.tree.prefix_tree import Branch

TREE_ATTENTION = "sapwood_tree"

KeyStore = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Called once a layer with the new nodes' keys and values. Returns those that the branches' paths number."""
Projector = Callable[[AdaptedLinear, Tensor], Tensor]
"""Applies a linear layer to the nodes' states. Only the hand-tuned path uses one."""


@dataclass(frozen=True)
class _Window:
    """Stands where `transformers` passes a layer its mask, which is all that tells some layers their window."""

    size: int | None

    def __getitem__(self, index: object) -> "_Window":
        """Some layers trim their mask to their keys."""
        return self


@dataclass(frozen=True)
class Pass:
    blocks: Sequence[Block]
    store: KeyStore | None
    projector: Projector | None = None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        if self.store is not None:
            key, value = self.store(key, value)
        return attend(query, key, value, self.blocks, rule)

    def run(self, decoder: nn.Module, inputs: Mapping[str, Tensor], positions: Tensor) -> Tensor:
        mask = torch.ones_like(positions)  # without one, falling positions are read as packed sequences
        output = decoder(**inputs, position_ids=positions, attention_mask=mask, use_cache=False, sapwood_pass=self)
        return output.last_hidden_state[0]


def tree_forward(
    decoder: nn.Module,
    inputs: Mapping[str, Tensor],
    branches: Sequence[Branch],
    store: KeyStore | None = None,
    projector: Projector | None = None,
) -> Tensor:
    """Final hidden states [nodes, hidden] of the branches' nodes. `inputs` are their ids or embeddings, as one row."""
    device = next(iter(inputs.values())).device
    depths = np.concatenate([np.arange(branch.start, len(branch.path)) for branch in branches])
    positions = torch.from_numpy(depths).to(device)[None]
    return Pass(plan_blocks(branches, device), store, projector).run(decoder, inputs, positions)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Window,
    *,
    sapwood_pass: Pass,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """query, key and value are [1, heads, nodes, dim]. Returns [1, nodes, heads, dim]."""
    if others.get("s_aux") is not None or others.get("position_bias") is not None:
        raise NotImplementedError("its attention has sinks or a position bias")
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    rule = Rule(query.shape[-1] ** -0.5 if scaling is None else scaling, attention_mask.size, softcap)
    return sapwood_pass.attend(query, key, value, rule)[None], None


def _mask(*, local_size: int | None = None, **others: Any) -> _Window:
    return _Window(local_size)


AttentionInterface.register(TREE_ATTENTION, _attention)
AttentionMaskInterface.register(TREE_ATTENTION, _mask)
