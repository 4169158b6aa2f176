"""`ModelShape`: the sizes that a model's layers give the kernels, found by running it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sapwood.engine.backends.cuda.recurrent.convolution import CudaConvolution
from sapwood.engine.backends.cuda.recurrent.dispatch import kernel_for
from sapwood.engine.backends.cuda.recurrent.gated_delta import CudaDeltaRule
from sapwood.engine.backends.generic.attention import AttentionKernel, AttentionSpec
from sapwood.engine.backends.generic.recurrent.scan import LayerScan, Recurrence
from sapwood.engine.backends.generic.tree_backend import TreeBackend
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.device import dtype_name
from sapwood.engine.model.probe import Probe
from sapwood.engine.tree.layer_states import LayerStates
from sapwood.engine.tree.prefix_tree import Branch


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    window: int | None
    softcap: float | None
    has_sinks: bool = False


@dataclass(frozen=True)
class ModelShape:
    device: str
    dtype: str
    hidden_size: int
    attention: Sequence[AttentionShape]
    """Each distinct kind of attention layer."""
    convolutions: Sequence[tuple[int, int, bool, str | None]] = ()
    """Channels, taps, whether there is a bias, and the activation."""
    delta_rules: Sequence[tuple[int, int, int]] = ()
    """Heads, key dim and value dim."""


def record_shape(model: Model, probe: Probe, device: torch.device) -> ModelShape:
    recorder = _Recorder(model)
    with torch.no_grad():
        recorder.forward(recorder.pack(list(probe.ids)), {})
    indexed = torch.empty(0, device=device).device  # for the trial's own process
    layers = list(recorder.layers), list(recorder.convolutions), list(recorder.delta_rules)
    return ModelShape(str(indexed), dtype_name(model.dtype), model.hidden_size, *layers)


class _Recorder(TreeBackend):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.layers: dict[AttentionShape, None] = {}
        self.convolutions: dict[tuple[int, int, bool, str | None], None] = {}
        self.delta_rules: dict[tuple[int, int, int], None] = {}

    def attention(self, branches: Sequence[Branch]) -> AttentionKernel:
        plain = super().attention(branches)

        def attend(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
            sizes = query.shape[1], key.shape[1], key.shape[2], value.shape[2]
            self.layers[AttentionShape(*sizes, spec.window, spec.softcap, spec.sinks is not None)] = None
            return plain(query, key, value, spec)

        return attend

    def scan(self, branches: Sequence[Branch], states: LayerStates | None) -> LayerScan:
        plain = super().scan(branches, states)

        def recur(layer: Hashable, recurrence: Recurrence, inputs: Sequence[Tensor]) -> Tensor:
            match kernel_for(recurrence, inputs):
                case CudaConvolution(weight=weight, bias=bias, activation=activation):
                    self.convolutions[len(weight), weight.shape[1], bias is not None, activation] = None
                case CudaDeltaRule():
                    self.delta_rules[inputs[2].shape[1], inputs[0].shape[2], inputs[2].shape[2]] = None
            return plain(layer, recurrence, inputs)

        return recur
