"""`CudaBackend`: the tree back end with FlashAttention, Triton kernels and CUDA graphs."""

import logging
from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor

from sapwood.core.errors import InputError
from sapwood.core.records import Ints
from sapwood.engine.backends.cuda.cuda_decoder import CudaDecoder
from sapwood.engine.backends.cuda.decoder_checks import decodes_correctly, graph_obstacle
from sapwood.engine.backends.cuda.flash_attention import flash_attend, supports_flash
from sapwood.engine.backends.cuda.flash_plan import plan_flash
from sapwood.engine.backends.cuda.hybrid_layers import hybrid_forwards
from sapwood.engine.backends.cuda.layer_kernels import CudaLayerOps
from sapwood.engine.backends.cuda.logprob_kernels import Float32Head, fused_pick
from sapwood.engine.backends.cuda.lora_linear import FusedLora
from sapwood.engine.backends.cuda.model_shape import record_shape
from sapwood.engine.backends.cuda.recurrent.dispatch import kernel_for
from sapwood.engine.backends.cuda.sampling_kernels import CudaVocabularyOps
from sapwood.engine.backends.cuda.sized_backend import SizedBackend
from sapwood.engine.backends.cuda.trial import describe_setup, kernel_failure
from sapwood.engine.backends.generic.attention import AttentionKernel, AttentionSpec
from sapwood.engine.backends.generic.recurrent.scan import LayerScan
from sapwood.engine.backends.interface import Images
from sapwood.engine.backends.llama_forward import try_forwards, use_fast_forward
from sapwood.engine.backends.logprobs import LogitRow
from sapwood.engine.backends.memory import MemoryPlan
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.device import is_cuda
from sapwood.engine.model.linear import Dense
from sapwood.engine.model.probe import Probe
from sapwood.engine.tree.layer_states import LayerStates
from sapwood.engine.tree.prefix_tree import Branch, Tree

log = logging.getLogger(__name__)

BRANCH_KEYS = 64
"""FlashAttention's backward pads each branch's queries, which takes about as much memory as this many keys."""


class CudaBackend(SizedBackend):
    name = "cuda"
    vocabulary_ops = CudaVocabularyOps()
    _pick = staticmethod(fused_pick)

    def __init__(self, model: Model, device: torch.device, memory: MemoryPlan | None, cuda_graphs: bool | None) -> None:
        """With no `memory`, the model is to be sharded, and only trains. It may not be on `device` yet.

        With `cuda_graphs` None, graphs are used if the model can be captured.
        """
        super().__init__(model)
        self._device, self.memory, self._cuda_graphs = device, memory, cuda_graphs

    def install(self, probe: Probe) -> str | None:
        try:
            obstacle = self._try_kernels(probe)
        except Exception as error:  # a kernel, or the driver, may fail in any way
            obstacle = f"its trial failed: {error!r}"
        if obstacle:
            return f"{obstacle} ({describe_setup(str(self._device))})"
        for layer in self.model.linears.values():
            if type(layer.op) is Dense:
                layer.op = Float32Head() if layer is self.model.head else FusedLora()
        if is_cuda(self.model.device):
            self._use_fused_layers(probe)
        if self.memory:
            self._fit_memory(0)
            self._choose_graphs(probe)
        return None

    def _try_kernels(self, probe: Probe) -> str | None:
        """Changes nothing in the model."""
        shape = record_shape(self.model, probe, self._device)
        self._layers = shape.attention
        if not self._layers:
            return "it has no attention layers"
        if (failure := kernel_failure(shape)) or not is_cuda(self.model.device):
            return failure
        if not self.matches(probe):
            return "with its kernels, a trial on a small tree gave other numbers than the model's own code"
        if self.memory and not decodes_correctly(self._decoder(uses_graphs=False), probe):
            return "with its kernels, a trial of decoding gave other numbers than the model's own code"
        return None

    def _use_fused_layers(self, probe: Probe) -> None:
        forwards = hybrid_forwards(self.model.decoder)
        is_fused = try_forwards(self, probe, forwards) if forwards else use_fast_forward(self, probe, CudaLayerOps())
        if is_fused and self.memory:
            self.memory = MemoryPlan.of(self)  # they save less for backward

    def _choose_graphs(self, probe: Probe) -> None:
        if self._cuda_graphs is not False and (obstacle := graph_obstacle(self._decoder, probe)):
            if self._cuda_graphs:
                raise InputError(f"cuda_graphs is true, but {self.model.name} can't use them: {obstacle}")
            log.warning("%s decodes without CUDA graphs, which is slower: %s.", self.model.name, obstacle)
            self._cuda_graphs = False

    @property
    def _max_keys(self) -> int:
        """In backward, a gathered key has copies and gradients for each key head, and the kernel's for each head."""
        return self._scratch_bytes // max((16 * x.kv_heads + 4 * x.heads) * x.key_dim for x in self._layers)

    def _takes_flash(self, key_dim: int, value_dim: int, softcap: float | None) -> bool:
        return supports_flash(self.model.device, self.model.dtype, key_dim, value_dim, softcap)

    def fits(self, branches: Sequence[Branch]) -> bool:
        """Each layer should gather all its keys at once."""
        if not self.memory:
            return super().fits(branches)
        windows = {x.window for x in self._layers if self._takes_flash(x.key_dim, x.value_dim, x.softcap)}
        if windows and len(branches) * BRANCH_KEYS > self._max_keys:
            return False
        return super().fits(branches) and all(len(plan_flash(branches, x, self._max_keys).cuts) == 2 for x in windows)

    def attention(self, branches: Sequence[Branch]) -> AttentionKernel:
        calls = cache(lambda window: plan_flash(branches, window, self._max_keys).calls(self.model.device))
        blocks = cache(partial(super().attention, branches))

        def attend(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
            if self._takes_flash(key.shape[2], value.shape[2], spec.softcap):
                return flash_attend(query, key, value, spec, calls(spec.window))
            return blocks()(query, key, value, spec)

        return attend

    def scan(self, branches: Sequence[Branch], states: LayerStates | None) -> LayerScan:
        plain = super().scan(branches, states)
        return lambda layer, recurrence, inputs: plain(layer, kernel_for(recurrence, inputs) or recurrence, inputs)

    def forward(self, tree: Tree, images: Images, states: LayerStates | None = None) -> Tensor:
        with torch.cuda.device_of(self.model.head.weight):  # Triton launches on the current device
            return super().forward(tree, images, states)

    def logprobs(self, hidden: Tensor, rows: Sequence[LogitRow], targets: Ints, entropy: bool) -> Tensor:
        with torch.cuda.device_of(hidden):
            return super().logprobs(hidden, rows, targets, entropy)

    def _decoder(self, uses_graphs: bool = True) -> CudaDecoder:
        assert self.memory is not None, "a sharded model doesn't sample"
        group = max(layer.heads // layer.kv_heads for layer in self._layers)
        return CudaDecoder(self, self.memory, group, uses_graphs and self._cuda_graphs is not False)
