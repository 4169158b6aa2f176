"""`CudaBackend`: the tree back end with the fast Llama forward, and decoding steps replayed as CUDA graphs."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sapwood.core.images import FIRST_IMAGE_ID
from sapwood.engine.backends.generic.attention import attend
from sapwood.engine.backends.generic.blocks import Block
from sapwood.engine.backends.generic.tree_backend import TreeBackend, TreePass
from sapwood.engine.backends.generic.tree_decoder import HIDDEN, TreeDecoder
from sapwood.engine.backends.interface import Backend, Decoder
from sapwood.engine.backends.llama_forward import use_fast_forward
from sapwood.engine.model.probe import Probe
from sapwood.engine.model.weights import Weights
from sapwood.engine.sampler.request import Request
from sapwood.engine.tree.layer_states import CachedStates
from sapwood.engine.tree.prefix_tree import Branch, Tree

MIN_KEYS = 128
MAX_GATHERED = 2**17
"""In a graph each row gathers its own keys. Above this many in total, sharing keys saves more than the graph does."""
MAX_GRAPHS = 16

Step = Callable[[Tensor, Tensor, Tensor, Block], None]
"""Fills cache slots, given tokens [1, rows], positions [1, rows], slots [rows] and their attention block."""


class GraphCache:
    """A step of a rounded-up shape is captured once, and then replayed with one launch.

    A graph holds the addresses of the weights and of the cache, so `clear` must precede any cache reallocation.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: dict[tuple[int, int, int], tuple[Weights, Tensor, Callable[[], None]]] = {}

    def clear(self) -> None:
        self._graphs.clear()

    def run(self, step: Step, weights: Weights, branches: Sequence[Branch], tokens: Sequence[int]) -> bool:
        """Runs the step as a CUDA graph. Returns False, having run nothing, if the step doesn't suit one."""
        rows, keys = _rounded(len(branches)), _rounded(max(MIN_KEYS, *(len(branch.path) for branch in branches)))
        if len(tokens) > len(branches) or rows * keys > MAX_GATHERED:
            return False
        table = np.empty((rows, 2 + keys), np.int64)  # a token, its position, and its path
        for row, branch, token in zip(table, branches, tokens, strict=False):
            row[:2], row[2:] = (token, branch.start), branch.path[0]
            row[2 : 3 + branch.start] = branch.path
        table[len(branches) :] = table[0]  # a padding row repeats the first row's write, to the same slot
        if (shape := (id(weights), rows, keys)) not in self._graphs:
            if len(self._graphs) == MAX_GRAPHS:
                self.clear()
            given = torch.tensor(table, device=self._device)
            self._graphs[shape] = weights, given, capture(lambda: step(*_inputs(given)), self._device)
        _, given, replay = self._graphs[shape]
        given.copy_(torch.from_numpy(table))
        replay()
        return True


def _rounded(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _inputs(table: Tensor) -> tuple[Tensor, Tensor, Tensor, Block]:
    positions, paths = table[:, 1:2], table[:, 2:]
    depths = torch.arange(paths.shape[1], device=table.device).expand(paths.shape)
    block = Block(slice(0, len(table)), paths.contiguous(), depths, positions, (depths <= positions)[:, None])
    return table[None, :, 0], positions.T, paths.gather(1, positions)[:, 0], block


def capture(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Without CUDA there is nothing to capture, and the step is simply called each time."""
    if device.type != "cuda":
        return step
    with torch.cuda.device(device):
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()  # libraries set themselves up in their first call, which can't be captured
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            step()
    return graph.replay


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
        self.cache.grow(before_moving=self._graphs.clear)
        can_capture = self.cache.pools and tree.tokens.max() < FIRST_IMAGE_ID
        if not (can_capture and self._graphs.run(self._step, owners[0].weights, tree.branches, tree.tokens.tolist())):
            super().fill(tree, owners)

    def _step(self, tokens: Tensor, positions: Tensor, slots: Tensor, block: Block) -> None:
        step = TreePass(partial(attend, blocks=[block]), CachedStates(self.cache, slots))
        self.cache.write(HIDDEN, slots, step.run(self.model.decoder, {"input_ids": tokens}, positions))

    def clear(self) -> None:
        super().clear()
        self._graphs.clear()
