"""`TreeBackend`: computes each distinct token once, on any device, in any model whose attention can be replaced."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count, cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from sapwood.core.records import Ints
from sapwood.engine.backends.generic.attention import AttentionKernel, AttentionSpec, attend
from sapwood.engine.backends.generic.blocks import plan_blocks
from sapwood.engine.backends.generic.tree_decoder import TreeDecoder
from sapwood.engine.backends.interface import Backend, Decoder, Images
from sapwood.engine.model.device import to_device
from sapwood.engine.model.probe import Probe
from sapwood.engine.tree.layer_states import LayerStates
from sapwood.engine.tree.prefix_tree import Branch, Tree, build_tree, split_by_subtree

_NAME = "sapwood_tree"


@dataclass(frozen=True)
class _Window:
    """Passed in place of the attention mask, since some layers learn their sliding window only from the mask."""

    size: int | None

    def __getitem__(self, index: object) -> "_Window":
        """Some layers trim their mask to their keys."""
        return self


@dataclass(frozen=True)
class TreePass:
    """One forward pass. It reaches each layer's attention as the keyword `sapwood_pass`."""

    kernel: AttentionKernel
    states: LayerStates | None
    _visits: dict[nn.Module, Iterator[int]] = field(default_factory=lambda: defaultdict(count))
    """Some models, such as DiffLlama, attend twice in a layer. Each call has its own KV cache entry."""

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        if self.states is not None:
            key, value = self.states.extend((layer, next(self._visits[layer])), key, value)
        return self.kernel(query, key, value, spec)

    def run(self, decoder: nn.Module, inputs: Mapping[str, Tensor], positions: Tensor) -> Tensor:
        """`inputs` are the nodes' ids or embeddings, and `positions` [1, nodes] their depths."""
        mask = torch.ones_like(positions)  # without one, decreasing positions are read as packed sequences
        output = decoder(**inputs, position_ids=positions, attention_mask=mask, use_cache=False, sapwood_pass=self)
        for layer, visits in self._visits.items():  # a layer that backward recomputes finds the same states
            self._visits[layer] = cycle(range(next(visits)))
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


_TREE_LAYERS = {"full_attention", "sliding_attention"}


class TreeBackend(Backend):
    name = "tree"

    def install(self, probe: Probe) -> str | None:
        module, decoder = self.model.module, self.model.decoder
        if others := set(getattr(module.config.get_text_config(), "layer_types", None) or ()) - _TREE_LAYERS:
            return f"it has {' and '.join(sorted(others))} layers"
        if getattr(module, "_is_stateful", False):
            return "it has recurrent layers"
        if not module.is_backend_compatible():
            return "its attention can't be replaced"
        if hasattr(module.config, "vision_config") and decoder.config is not module.config:  # skip the vision encoder
            module = decoder
        original = module.config._attn_implementation
        use_tree_attention(module)
        try:
            if self.matches(probe):
                return None
            reason = "a trial on a small tree gave other numbers than plain attention"
        except Exception as error:  # the model's own code may fail in any way with our attention
            reason = f"a trial on a small tree failed: {error}"
        module.set_attn_implementation(original)
        return reason

    def split(self, sequences: Sequence[Ints]) -> list[list[int]]:
        return split_by_subtree(sequences, self.model.token_budget)

    def pack(self, sequences: Sequence[Ints]) -> Tree:
        return build_tree(sequences)

    def attention(self, branches: Sequence[Branch]) -> AttentionKernel:
        """Plans the branches as masked blocks. A back end whose kernel takes index ranges overrides this."""
        return partial(attend, blocks=plan_blocks(branches, self.model.device))

    def forward(self, tree: Tree, images: Images, states: LayerStates | None = None) -> Tensor:
        depths = np.concatenate([np.arange(branch.start, len(branch.path)) for branch in tree.branches])
        inputs, positions = self.model.inputs(tree.tokens[None], images), to_device(depths, self.model.device)
        return TreePass(self.attention(tree.branches), states).run(self.model.decoder, inputs, positions[None])

    def new_decoder(self) -> Decoder:
        return TreeDecoder(self)
