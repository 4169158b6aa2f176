"""A faster forward for the Llama family: the same maths in fewer operations, with less saved for backward.

It replaces only the `forward` of the decoder and of its layers, so parameters, and hooks on layers, stay as they are.
"""

from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast

from sapwood.engine.backends.generic.attention import AttentionSpec
from sapwood.engine.backends.generic.tree_backend import TreePass
from sapwood.engine.backends.interface import Backend
from sapwood.engine.model.linear import AdaptedLinear
from sapwood.engine.model.probe import Probe

FAMILY = {"llama", "mistral", "qwen2", "qwen3"}


class LayerOps(Protocol):
    """A device's way to do a layer's elementwise work. A `norm` is one of the model's RMSNorm modules."""

    def lay_out(self, hidden: Tensor) -> Tensor:
        """The embeddings [nodes, hidden], in the memory layout that suits the layers."""

    def norm(self, norm: Any, x: Tensor) -> Tensor: ...

    def rotate(self, norm: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """RoPE on x [nodes, heads, dim], after `norm` unless that is None. `sin` has its first half negated."""

    def gate(self, gate: Tensor, up: Tensor) -> Tensor:
        """silu(gate) * up"""


def is_llama_like(config: Any) -> bool:
    return config.model_type in FAMILY and config.hidden_act == "silu" and not getattr(config, "sliding_window", None)


def use_fast_forward(backend: Backend, probe: Probe, ops: LayerOps) -> str | None:
    """Installs the fast forward, or returns why not. It is checked, since `transformers` may change these layers."""
    decoder = backend.model.decoder
    if not is_llama_like(decoder.config):
        return f"the {backend.name} back end takes only Llama, Mistral and Qwen, with SiLU and no sliding window"
    decoder.forward = partial(_decoder, decoder, ops)
    for layer in decoder.layers:
        layer.forward = partial(_layer, layer, ops)
    with suppress(Exception):  # a changed layer, or a kernel, may fail in any way
        if backend.matches(probe):
            return None
    for module in decoder, *decoder.layers:
        del module.forward
    return f"the {backend.name} back end didn't match the model's own code in a trial"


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
    cos, sin = (x.flatten(0, 1)[:, None] for x in decoder.rotary_emb(hidden, position_ids))
    first, second = sin.chunk(2, -1)
    sin = torch.cat([-first, second], -1)  # so that RoPE's rotate_half is a roll
    hidden = ops.lay_out(hidden)
    for layer in decoder.layers:
        hidden = layer(hidden, cos, sin, sapwood_pass)
    return BaseModelOutputWithPast(last_hidden_state=ops.norm(decoder.norm, hidden)[None])


def _layer(layer: Any, ops: LayerOps, hidden: Tensor, cos: Tensor, sin: Tensor, tree: TreePass) -> Tensor:
    """hidden [nodes, hidden]; cos and sin [nodes, 1, dim]."""
    attention, mlp = layer.self_attn, layer.mlp
    normed = ops.norm(layer.input_layernorm, hidden)
    query, key, value = (
        _project(linear, normed).contiguous().view(len(hidden), -1, attention.head_dim)
        for linear in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    query = ops.rotate(getattr(attention, "q_norm", None), query, cos, sin)
    key = ops.rotate(getattr(attention, "k_norm", None), key, cos, sin)
    attended = tree.attend(attention, query, key, value, AttentionSpec(attention.scaling, None, None))
    hidden = hidden + _project(attention.o_proj, attended.flatten(1))

    normed = ops.norm(layer.post_attention_layernorm, hidden)
    gated = ops.gate(_project(mlp.gate_proj, normed), _project(mlp.up_proj, normed))
    return hidden + _project(mlp.down_proj, gated)


def _project(linear: AdaptedLinear, x: Tensor) -> Tensor:
    """Skips the module's reshaping and copy, unless tensor parallelism has put hooks on it."""
    return linear(x) if linear._forward_hooks or linear._forward_pre_hooks else linear.op(linear, x)
