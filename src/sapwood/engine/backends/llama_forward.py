"""A faster forward for the Llama family: the same maths in fewer operations, with less saved for backward.

It replaces only the `forward` of the decoder and of its layers, so parameters, and hooks on layers, stay as they are.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from sapwood.engine.backends.generic.attention import AttentionSpec
from sapwood.engine.backends.generic.tree_backend import TreePass
from sapwood.engine.backends.interface import Backend
from sapwood.engine.model.linear import AdaptedLinear
from sapwood.engine.model.probe import Probe

log = logging.getLogger(__name__)

FAMILY = {"llama", "mistral", "qwen2", "qwen3"}


class LayerOps(ABC):
    """A device's way to do a layer's work. A `norm` is one of the model's RMSNorm modules."""

    def project(self, layers: Sequence[AdaptedLinear], x: Tensor, residual: Tensor | None = None) -> Sequence[Tensor]:
        """The results of linear layers with one input, plus any `residual`. It skips a module's reshaping and copy."""
        results = [layer(x) if has_hooks(layer) else layer.op(layer, x) for layer in layers]
        return results if residual is None else [residual + result for result in results]

    @abstractmethod
    def norm(self, norm: Any, x: Tensor) -> Tensor: ...

    @abstractmethod
    def rotate(self, norm: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """RoPE on x [nodes, heads, dim], after `norm` unless that is None. `sin` has its first half negated."""

    @abstractmethod
    def gate(self, gate: Tensor, up: Tensor) -> Tensor:
        """silu(gate) * up"""


def has_hooks(layer: AdaptedLinear) -> bool:
    """Tensor parallelism puts them there."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks)


def is_llama_like(config: Any) -> bool:
    return config.model_type in FAMILY and config.hidden_act == "silu" and not getattr(config, "sliding_window", None)


def use_fast_forward(backend: Backend, probe: Probe, ops: LayerOps) -> bool:
    """Returns whether the fast forward was installed."""
    decoder = backend.model.decoder
    if not is_llama_like(decoder.config):
        return False
    layers = {layer: partial(_layer, layer, ops) for layer in decoder.layers}
    return try_forwards(backend, probe, {decoder: partial(_decoder, decoder, ops), **layers})


def try_forwards(backend: Backend, probe: Probe, forwards: Mapping[nn.Module, Callable[..., Any]]) -> bool:
    """Gives modules these forwards if the model then computes the same, since `transformers` may change its layers."""
    for module, forward in forwards.items():
        module.forward = forward
    with suppress(Exception):  # a changed layer, or a kernel, may fail in any way
        if backend.matches(probe):
            return True
    for module in forwards:
        del module.forward
    log.warning("%s runs without fused layers, which failed a trial against its own code.", backend.model.name)
    return False


def _decoder(
    decoder: Any,
    ops: LayerOps,
    *,
    position_ids: Tensor,
    sapwood_pass: TreePass,
    input_ids: Tensor | None = None,
    inputs_embeds: Tensor | None = None,
    **others: object,
) -> BaseModelOutputWithPast:
    hidden = (decoder.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds).flatten(0, 1)
    hidden = run_layers(decoder, ops, *layer_inputs(decoder, hidden, position_ids), sapwood_pass)
    return BaseModelOutputWithPast(last_hidden_state=hidden[None])


def layer_inputs(decoder: Any, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The layers' inputs: hidden [nodes, hidden], and RoPE's cos and sin [nodes, 1, dim]."""
    cos, sin = (x.flatten(0, 1)[:, None] for x in decoder.rotary_emb(hidden, positions))
    first, second = sin.chunk(2, -1)
    return hidden, cos.contiguous(), torch.cat([-first, second], -1)  # so that RoPE's rotate_half is a roll


def run_layers(decoder: Any, ops: LayerOps, hidden: Tensor, cos: Tensor, sin: Tensor, tree: TreePass) -> Tensor:
    for layer in decoder.layers:
        hidden = layer(hidden, cos, sin, tree)
    return ops.norm(decoder.norm, hidden)


def _layer(layer: Any, ops: LayerOps, hidden: Tensor, cos: Tensor, sin: Tensor, tree: TreePass) -> Tensor:
    attention, mlp = layer.self_attn, layer.mlp
    normed = ops.norm(layer.input_layernorm, hidden)
    projected = ops.project([attention.q_proj, attention.k_proj, attention.v_proj], normed)
    query, key, value = (x.contiguous().view(len(hidden), -1, attention.head_dim) for x in projected)
    query = ops.rotate(getattr(attention, "q_norm", None), query, cos, sin)
    key = ops.rotate(getattr(attention, "k_norm", None), key, cos, sin)
    attended = tree.attend(attention, query, key, value, AttentionSpec(attention.scaling, None, None))
    (hidden,) = ops.project([attention.o_proj], attended.flatten(1), hidden)

    normed = ops.norm(layer.post_attention_layernorm, hidden)
    return ops.project([mlp.down_proj], ops.gate(*ops.project([mlp.gate_proj, mlp.up_proj], normed)), hidden)[0]
