"""`PaddedBackend`: each sequence as its own row, through the model's own attention. Any architecture can take it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sapwood.core.records import Ints
from sapwood.engine.backends.interface import Backend, Decoder, Images
from sapwood.engine.backends.padded.padded_decoder import PaddedDecoder
from sapwood.engine.tree.layer_states import LayerStates
from sapwood.engine.tree.prefix_tree import Branch, Tree


class PaddedBackend(Backend):
    name = "padded"

    def split(self, sequences: Sequence[Ints]) -> list[list[int]]:
        batches: list[list[int]] = []
        for i in sorted(range(len(sequences)), key=lambda i: len(sequences[i])):
            if not batches or (len(batches[-1]) + 1) * len(sequences[i]) > self.model.token_budget:
                batches.append([])
            batches[-1].append(i)
        return batches

    def pack(self, sequences: Sequence[Ints]) -> Tree:
        """Padding goes on the right, where no causal layer of any kind can see it, so no mask is needed."""
        width = max(map(len, sequences))
        tokens = np.concatenate([np.pad(ids, (0, width - len(ids))) for ids in sequences])
        paths = list(np.arange(len(tokens)).reshape(-1, width))
        return Tree(tokens, [Branch(path, 0) for path in paths], paths)

    def forward(self, tree: Tree, images: Images, states: LayerStates | None = None) -> Tensor:
        assert states is None, "every row starts at the root"
        tokens = tree.tokens.reshape(len(tree.branches), -1)
        mask = torch.ones(tokens.shape, dtype=torch.long, device=self.model.device)
        output = self.model.decoder(**self.model.inputs(tokens, images), attention_mask=mask, use_cache=False)
        return output.last_hidden_state.flatten(0, 1)

    def new_decoder(self) -> Decoder:
        return PaddedDecoder(self.model)
