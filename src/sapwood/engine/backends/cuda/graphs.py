"""`GraphCache`: a decoding step of a given number of rows is captured once, and then replayed with one launch."""

import gc
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from sapwood.core.records import Ints
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.weights import Lora, Weights
from sapwood.engine.tree.tensors import to_device

MAX_GRAPHS = 48
MAX_ADAPTER_SHAPES = 4
MAX_FAILURES = 3
CAPTURE_BYTES = 2 * 10**9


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
        self._has_wider_parameters = any(x.dtype != model.dtype for x in model.module.parameters())
        self._failures = Counter[int]()
        """By the length of a step's inputs, how many captures in a row have run out of memory."""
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
        if graph:  # its weights are gone. It goes with all its pool's graphs, since they share cuBLAS's workspace.
            self.clear()
        given, was_seen, self._seen = to_device(inputs, self._model.device), self._seen == key, key
        result = step(given)  # kernels compile and libraries start up in their first call, which can't be captured
        is_cast_each_step = self._has_wider_parameters and weights.tensors and not weights.lora
        # A capture costs several steps, so a size must come twice in a row.
        if was_seen and not is_cast_each_step and self._failures[len(inputs)] < MAX_FAILURES:
            self._capture = self._capture or Capture()
            try:
                with self._model.using(weights):
                    self._graphs[key] = _Graph(weakref.ref(weights), given, self._capture(lambda: step(given)))
                self._failures[len(inputs)] = 0
            except torch.OutOfMemoryError:
                self._failures[len(inputs)] += 1
                self.clear()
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
    """Records steps as graphs, without running them. They share a memory pool, and a stream for cuBLAS's workspace."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def __call__(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        # A capture can't use what torch has cached, nor the pools of dead graphs. `torch.cuda.graph` would always free
        # those first, and the next update would wait to allocate it all again.
        if torch.cuda.mem_get_info()[0] < CAPTURE_BYTES:
            torch.cuda.empty_cache()
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            gc.disable()  # collecting an old graph now would spoil the capture
            try:
                result = step()
            finally:
                if was_collecting:
                    gc.enable()
                graph.capture_end()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
