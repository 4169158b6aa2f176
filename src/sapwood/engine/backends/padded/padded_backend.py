"""`PaddedBackend`: each sequence as its own row, through the model's own attention. It suits any architecture."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sapwood.core.records import Ints
from sapwood.engine.backends.interface import Backend, Decoder, Images
from sapwood.engine.backends.padded.padded_decoder import PaddedDecoder, find_abilities
from sapwood.engine.model.probe import Probe
from sapwood.engine.tree.image_layout import grid_positions
from sapwood.engine.tree.layer_states import LayerStates
from sapwood.engine.tree.micro_batches import MicroBatch, Schedule
from sapwood.engine.tree.prefix_tree import Branch, Tree
from sapwood.engine.tree.tensors import to_device


class PaddedBackend(Backend):
    name = "padded"

    def split(self, sequences: Sequence[Ints]) -> Schedule:
        """By length, and never within a sequence."""
        order, groups = sorted(range(len(sequences)), key=lambda i: len(sequences[i])), list[list[int]]()
        for i in order:
            if not groups or (len(groups[-1]) + 1) * len(sequences[i]) > self.model.token_budget:
                groups.append([])
            groups[-1].append(i)
        paths, batches, first = list(sequences), [], 0
        for group in groups:
            tree = self.pack([sequences[i] for i in group])
            for i, path in zip(group, tree.paths, strict=True):
                paths[i] = first + path[: len(sequences[i])]
            batches.append(MicroBatch(tree, first + np.arange(len(tree.tokens))))
            first += len(tree.tokens)
        return Schedule(paths, order, batches, batches)

    def pack(self, sequences: Sequence[Ints]) -> Tree:
        """Padding goes on the right, where no causal layer of any kind can see it, so no mask is needed."""
        width = max(map(len, sequences))
        tokens = np.concatenate([np.pad(ids, (0, width - len(ids))) for ids in sequences])
        paths = list(np.arange(len(tokens)).reshape(-1, width))
        return Tree(tokens, [Branch(path, 0) for path in paths], paths)

    def forward(self, tree: Tree, images: Images, states: LayerStates | None = None) -> Tensor:
        assert states is None, "every row starts at the root"
        tokens = tree.tokens.reshape(len(tree.branches), -1)
        model, inputs = self.model, self.model.inputs(tokens, images)
        mask = model.image_masks(tokens) or torch.ones(tokens.shape, dtype=torch.long, device=model.device)
        if model.has_grids and images:
            positions = np.stack([grid_positions(row, images) for row in tokens], 1)
            inputs["position_ids"] = to_device(positions, model.device)
        output = model.decoder(**inputs, attention_mask=mask, use_cache=False)
        return output.last_hidden_state.flatten(0, 1)

    def install(self, probe: Probe) -> str | None:
        if self.model.device.type == "cuda":  # cuDNN plans anew for each shape, and so for each decoding step
            torch.backends.cuda.enable_cudnn_sdp(False)
        self._abilities = find_abilities(self.model, probe)
        return None

    def new_decoder(self) -> Decoder:
        return PaddedDecoder(self.model, self._abilities)
