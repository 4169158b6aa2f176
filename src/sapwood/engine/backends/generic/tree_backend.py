"""`TreeBackend`: computes each distinct token once, on any device, in any model whose attention can be replaced."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sapwood.core.records import Ints
from sapwood.engine.backends.generic.attention import AttentionKernel, attend
from sapwood.engine.backends.generic.blocks import plan_blocks
from sapwood.engine.backends.generic.tree_decoder import TreeDecoder
from sapwood.engine.backends.generic.tree_forward import TreePass, use_tree_attention
from sapwood.engine.backends.interface import Backend, Decoder, Images
from sapwood.engine.model.probe import Probe
from sapwood.engine.tree.layer_states import LayerStates
from sapwood.engine.tree.prefix_tree import Branch, Tree, build_tree, split_by_subtree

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
        if hasattr(module.config, "vision_config") and decoder.config is not module.config:  # not the encoder's
            module = decoder
        original = module.config._attn_implementation
        use_tree_attention(module)
        try:
            if self.matches(probe):
                return None
            reason = "a trial on a small tree gave other numbers than plain attention"
        except Exception as error:  # the model's own code met our attention, and may fail in any way
            reason = f"a trial on a small tree failed: {error}"
        module.set_attn_implementation(original)
        return reason

    def split(self, sequences: Sequence[Ints]) -> list[list[int]]:
        return split_by_subtree(sequences, self.model.token_budget)

    def pack(self, sequences: Sequence[Ints]) -> Tree:
        return build_tree(sequences)

    def attention(self, branches: Sequence[Branch]) -> AttentionKernel:
        """Here the branches become masked blocks. A kernel that takes index ranges overrides this."""
        return partial(attend, blocks=plan_blocks(branches, self.model.device))

    def forward(self, tree: Tree, images: Images, states: LayerStates | None = None) -> Tensor:
        depths = np.concatenate([np.arange(branch.start, len(branch.path)) for branch in tree.branches])
        inputs, positions = self.model.inputs(tree.tokens[None], images), torch.from_numpy(depths).to(self.model.device)
        return TreePass(self.attention(tree.branches), states).run(self.model.decoder, inputs, positions[None])

    def new_decoder(self) -> Decoder:
        return TreeDecoder(self)
