"""`CudaBackend`: the tree with the fast Llama forward, and decoding steps replayed as CUDA graphs."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from sapwood.core.images import FIRST_IMAGE_ID
from sapwood.engine.backends.cuda.graphs import GraphCache
from sapwood.engine.backends.generic.attention import attend
from sapwood.engine.backends.generic.blocks import Block
from sapwood.engine.backends.generic.tree_backend import TreeBackend
from sapwood.engine.backends.generic.tree_decoder import HIDDEN, TreeDecoder
from sapwood.engine.backends.generic.tree_forward import TreePass
from sapwood.engine.backends.interface import Backend, Decoder
from sapwood.engine.backends.llama_forward import use_fast_forward
from sapwood.engine.model.probe import Probe
from sapwood.engine.sampler.request import Request
from sapwood.engine.tree.layer_states import CachedStates
from sapwood.engine.tree.prefix_tree import Tree


class CudaBackend(TreeBackend):
    name = "cuda"

    def install(self, probe: Probe) -> str | None:
        if getattr(getattr(self.model.decoder, "rotary_emb", None), "rope_type", None) in ("dynamic", "longrope"):
            return "its RoPE changes with the length"
        return use_fast_forward(self, probe)

    def new_decoder(self) -> Decoder:
        return _GraphDecoder(self)


class _GraphDecoder(TreeDecoder):
    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._graphs = GraphCache(self.model.device)

    def fill(self, tree: Tree, owners: Sequence[Request]) -> None:
        if self.cache.grow():
            self._graphs.clear()
        can_capture = self.cache.pools and tree.tokens.max() < FIRST_IMAGE_ID
        if not (can_capture and self._graphs.run(self._step, owners[0].weights, tree.branches, tree.tokens.tolist())):
            super().fill(tree, owners)

    def _step(self, tokens: Tensor, positions: Tensor, slots: Tensor, block: Block) -> None:
        step = TreePass(partial(attend, blocks=[block]), CachedStates(self.cache, slots))
        self.cache.write(HIDDEN, slots, step.run(self.model.decoder, {"input_ids": tokens}, positions))

    def clear(self) -> None:
        super().clear()
        self._graphs.clear()
