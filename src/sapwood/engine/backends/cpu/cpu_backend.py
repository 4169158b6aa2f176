"""`CpuBackend`: the tree back end with native kernels and, for the Llama family, fused layers and activation reuse."""

import weakref
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sapwood.engine.backends.cpu.activation_reuse import ActivationReuse
from sapwood.engine.backends.cpu.cpu_attention import CpuAttention
from sapwood.engine.backends.cpu.cpu_decoder import CpuDecoder
from sapwood.engine.backends.cpu.cpu_linear import CpuDense
from sapwood.engine.backends.cpu.kernels import vocabulary
from sapwood.engine.backends.cpu.kernels.matmul import matmul
from sapwood.engine.backends.cpu.kernels.tiles import HAS_BF16_DOT
from sapwood.engine.backends.cpu.layer_ops import CpuLayerOps, is_native
from sapwood.engine.backends.cpu.matmul_dispatch import cpu_matmul, takes_kernel
from sapwood.engine.backends.cpu.packed_weights import PackedWeights
from sapwood.engine.backends.cpu.spare_memory import spare_bytes
from sapwood.engine.backends.generic.tree_backend import TreeBackend
from sapwood.engine.backends.generic.tree_decoder import TreeDecoder
from sapwood.engine.backends.interface import Decoder, Images
from sapwood.engine.backends.llama_forward import use_fast_forward
from sapwood.engine.backends.vocabulary_ops import VocabularyOps
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.linear import AdaptedLinear, Dense
from sapwood.engine.model.probe import Probe, agree
from sapwood.engine.model.weights import Weights
from sapwood.engine.tree.layer_states import LayerStates
from sapwood.engine.tree.prefix_tree import Branch, Tree


def use_native_linears(model: Model) -> None:
    """Gives dense layers the matmul kernel, under any back end. If its trial fails, this raises and changes nothing."""
    x = torch.arange(40 * 70.0).view(40, 70).sin().to(model.dtype)
    if not agree(matmul(x, x), x @ x.T, 0.02):
        raise ArithmeticError("a matmul gave other numbers than torch's")
    packed = PackedWeights(partial(spare_bytes, weakref.proxy(model)))
    body, head = CpuDense(packed), CpuDense(packed, torch.float32)  # in bf16, a logit of 20 would be off by up to 0.06
    for layer in model.linears.values():
        if isinstance(layer.op, Dense):
            layer.op = head if layer is model.head else body


class _CpuVocabularyOps(VocabularyOps):
    def log_softmax(self, logits: Tensor) -> Tensor:
        return super().log_softmax(logits) if logits.requires_grad else vocabulary.log_softmax(logits.contiguous())

    def probabilities(self, logprobs: Tensor, dtype: torch.dtype) -> Tensor:
        return vocabulary.exponentials(logprobs, dtype)

    def mix_rows(self, weights: Tensor, head: AdaptedLinear) -> Tensor:
        is_wanted = takes_kernel(len(weights), weights.dtype)
        packed = head.op.packed.of(head, is_wanted)[1] if isinstance(head.op, CpuDense) else None
        return cpu_matmul(weights, head.weight.T, packed)

    def inverse_cdf(self, logprobs: Tensor, uniform: Tensor) -> Tensor:
        return vocabulary.inverse_cdf(logprobs, uniform)


class CpuBackend(TreeBackend):
    name = "cpu"
    vocabulary_ops = _CpuVocabularyOps()
    _reuse: ActivationReuse | None = None

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.ops, self._is_fused = CpuLayerOps(), False
        self._layers = [layer for layer in model.decoder.modules() if isinstance(layer, AdaptedLinear)]

    def install(self, probe: Probe) -> str | None:
        try:
            if not self.matches(probe):
                return "with its kernels, a trial on a small tree gave other numbers than the model's own code"
        except Exception as error:  # a kernel may fail to compile in any way
            return f"its trial failed: {error!r}"
        self._is_fused = use_fast_forward(self, probe, self.ops)
        return None

    @property
    def _is_native(self) -> bool:
        """Whether every operation of every layer is one of our kernels."""
        return self._is_fused and all(map(is_native, self._layers))

    def attention(self, branches: Sequence[Branch]) -> CpuAttention:
        return CpuAttention(branches, partial(super().attention, branches))

    @property
    def bf16_would_pay(self) -> bool:
        return HAS_BF16_DOT and self.model.dtype == torch.float32 and not self.model.quantization

    def reusable_bytes(self) -> int:
        to_pack = sum(layer.weight.nbytes for layer in self.model.linears.values())
        return max(0, spare_bytes(self.model) - to_pack) if self._is_native and not self.model.recomputes else 0

    def expect_update(self, weights: Weights, max_bytes: int) -> None:
        if not self._is_native or self.model.recomputes:
            return
        if not (self._reuse and self._reuse.max_bytes == max_bytes):
            self._reuse = ActivationReuse(self._layers, self.model.dtype, max_bytes)
        self._reuse.start(weights.key)
        backend = weakref.ref(self)  # a trainer keeps its tensors from step to step, so they are freed when it is
        self._watch = weakref.ref(next(iter(weights.tensors.values())), lambda _: setattr(backend(), "_reuse", None))

    @property
    def reuse(self) -> ActivationReuse | None:
        """The recorded activations, if they belong to the model's active weights."""
        reuse = self._reuse
        return reuse if reuse and reuse.key == self.model.weights.key else None

    @property
    def _replayable(self) -> ActivationReuse | None:
        """The sampler records in inference mode, and a layer that backward recomputes must do the same work again."""
        return None if torch.is_inference_mode_enabled() or self.model.recomputes else self.reuse

    def reused_nodes(self, tree: Tree) -> NDArray[np.bool_]:
        return self._replayable.rows_to_reuse(tree) >= 0 if self._replayable else super().reused_nodes(tree)

    def forward(self, tree: Tree, images: Images, states: LayerStates | None = None) -> Tensor:
        if not self._replayable:
            return super().forward(tree, images, states)
        with self.ops.redirected(self._replayable.replayer(tree)):
            return super().forward(tree, images, states)

    def new_decoder(self) -> Decoder:
        return CpuDecoder(self) if self._is_native else TreeDecoder(self)
