"""`GraphCache`: a decoding step of a given number of rows is captured once, and then replayed with one launch."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from sapwood.core.records import Ints
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.device import to_device
from sapwood.engine.model.weights import Lora, Weights

MAX_GRAPHS = 48
MAX_ADAPTER_SHAPES = 4


def padded_rows(rows: int) -> int:
    """The size of the graph that serves this many rows."""
    return 1 << (rows - 1).bit_length() if rows <= 32 else -(-rows // 32) * 32


@dataclass(frozen=True)
class _Graph:
    weights: weakref.ref[Weights]
    inputs: Tensor
    replay: Callable[[], Tensor]


class GraphCache:
    """A graph holds the addresses of all that it reads, so `clear` must precede moving the KV cache or the model.

    Each version of an adapter is copied into fixed buffers, and so reuses the graphs. Full weights get their own.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self.clear()

    def clear(self) -> None:
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: Hashable = None
        self._buffers: dict[Lora, tuple[Weights, weakref.ref[Weights]]] = {}
        self._capture: Capture | None = None

    def run(self, step: Callable[[Tensor], Tensor], inputs: Ints) -> Tensor:
        """`step(inputs)` under the active weights. The next call overwrites the result."""
        if len(self._graphs) > MAX_GRAPHS or len(self._buffers) > MAX_ADAPTER_SHAPES:
            self.clear()
        weights = self._fixed(self._model.weights)
        graph = self._graphs.get(key := (id(weights), len(inputs)))
        if graph and graph.weights() is weights:
            graph.inputs.copy_(torch.from_numpy(inputs), non_blocking=True)
            return graph.replay()
        given = to_device(inputs, self._model.device)
        if self._seen != key:  # a capture costs several steps, so a size must first come twice in a row
            self._seen = key
            return step(given)
        self._capture = self._capture or Capture(self._model.device)
        with self._model.using(weights):
            result, replay = self._capture(lambda: step(given))
        self._graphs[key] = _Graph(weakref.ref(weights), given, replay)
        return result

    def _fixed(self, weights: Weights) -> Weights:
        if not weights.lora:
            return weights
        buffers, held = self._buffers.get(weights.lora) or (weights.frozen(self._model.dtype), weakref.ref(weights))
        if held() is not weights:
            torch._foreach_copy_(list(buffers.tensors.values()), [weights.tensors[name] for name in buffers.tensors])
        self._buffers[weights.lora] = buffers, weakref.ref(weights)
        return buffers


class Capture:
    """Captures graphs that share one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), _capture_stream(device)

    def __call__(self, step: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
        """Runs the step exactly once. Returns its result, and a function that replays it."""
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):  # not `torch.cuda.graph`, which first empties the allocator's cache
            first = step()  # kernels compile and libraries start up in their first call, which can't be captured
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = step()
            finally:
                graph.capture_end()
        main.wait_stream(self._stream)

        def replay() -> Tensor:
            graph.replay()
            return result

        return first, replay


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for every stream that it has run on, so all captures share one."""
    return torch.cuda.Stream(device)
