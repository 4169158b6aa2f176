"""`CpuBackend`: `TreeBackend` with the fast Llama forward and, in fp32, activation reuse and merged-LoRA decoding."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from sapwood.engine.backends.cpu.activation_reuse import ActivationReuse
from sapwood.engine.backends.cpu.cpu_linear import CpuDense, Projector
from sapwood.engine.backends.cpu.layer_ops import CpuLayerOps
from sapwood.engine.backends.cpu.merged_lora import MergedLora
from sapwood.engine.backends.generic.tree_backend import TreeBackend
from sapwood.engine.backends.generic.tree_decoder import TreeDecoder
from sapwood.engine.backends.interface import Decoder, Images
from sapwood.engine.backends.llama_forward import use_fast_forward
from sapwood.engine.model.linear import AdaptedLinear, Dense
from sapwood.engine.model.probe import Probe
from sapwood.engine.model.weights import Weights
from sapwood.engine.sampler.request import Request
from sapwood.engine.tree.layer_states import LayerStates
from sapwood.engine.tree.prefix_tree import Tree


class _Redirectable(CpuDense):
    """The op shared by all the decoder's linear layers. During one pass, a `Projector` may replace it."""

    _projector: Projector | None = None

    def __call__(self, layer: AdaptedLinear, x: Tensor, outputs: Tensor | None = None) -> Tensor:
        return self._projector(layer, x) if self._projector else super().__call__(layer, x, outputs)

    @contextmanager
    def redirected(self, projector: Projector | None) -> Iterator[None]:
        self._projector = projector
        try:
            yield
        finally:
            self._projector = None


class CpuBackend(TreeBackend):
    name = "cpu"
    _op: _Redirectable | None = None
    _reuse: tuple[tuple[str, int], ActivationReuse] | None = None
    """The recorded activations, with the cache key of the weights that produced them."""

    def install(self, probe: Probe) -> str | None:
        if obstacle := use_fast_forward(self, probe, CpuLayerOps()):
            return obstacle
        layers = [layer for layer in self.model.decoder.modules() if isinstance(layer, AdaptedLinear)]
        if self.model.dtype == torch.float32 and all(isinstance(layer.op, Dense) for layer in layers):
            self._op = _Redirectable()
            for layer in layers:
                layer.op = self._op
        return None

    def expect_update(self, weights: Weights) -> None:
        if self._op and not self.model.recomputes:
            _, reuse = self._reuse = weights.key, ActivationReuse(self.model.token_budget)
            self._watch = weakref.ref(weights, lambda _: reuse.close())  # when their trainer steps, loads or is freed

    @property
    def reuse(self) -> ActivationReuse | None:
        """The recorded activations, if they belong to the model's active weights."""
        return self._reuse[1] if self._reuse and self._reuse[0] == self.model.weights.key else None

    def forward(self, tree: Tree, images: Images, states: LayerStates | None = None) -> Tensor:
        if not (self._op and self.reuse and torch.is_grad_enabled()) or states is not None or self.model.recomputes:
            return super().forward(tree, images, states)
        with self._op.redirected(self.reuse.replayer(tree)):
            return super().forward(tree, images)

    def new_decoder(self) -> Decoder:
        return _CpuDecoder(self, self._op) if self._op else TreeDecoder(self)


class _CpuDecoder(TreeDecoder):
    """Records its matmul results while the next update may reuse them, and otherwise decodes with LoRA merged."""

    backend: CpuBackend

    def __init__(self, backend: CpuBackend, op: _Redirectable) -> None:
        super().__init__(backend)
        self._op, self._merged = op, MergedLora(backend.model)

    def fill(self, tree: Tree, owners: Sequence[Request], state_rows: Mapping[int, int]) -> None:
        recorder = None
        if (reuse := self.backend.reuse) and reuse.max_nodes:
            runs = [(x.tokens[: len(own.path)], own.start) for x, own in zip(owners, tree.branches, strict=True)]
            recorder = reuse.recorder(runs, self.cache.index.bound)
        with self._op.redirected(recorder or self._merged.projector(self.model.weights)):
            super().fill(tree, owners, state_rows)

    def clear(self) -> None:
        super().clear()
        self._merged.clear()
