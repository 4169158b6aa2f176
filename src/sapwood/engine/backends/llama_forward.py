"""A faster forward for the Llama family: the same maths in fewer operations, with less saved for backward.

It replaces only the `forward` of the decoder and of its layers, so parameters, and hooks on layers, stay as they are.
"""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu
from transformers.modeling_outputs import BaseModelOutputWithPast

from sapwood.engine.backends.cpu.cpu_linear import recomputable
from sapwood.engine.backends.cpu.matmul import FEW_ROWS
from sapwood.engine.backends.generic.attention import AttentionSpec
from sapwood.engine.backends.generic.tree_backend import TreePass
from sapwood.engine.backends.interface import Backend
from sapwood.engine.model.linear import AdaptedLinear
from sapwood.engine.model.probe import Probe

FAMILY = {"llama", "mistral", "qwen2", "qwen3"}


def use_fast_forward(backend: Backend, probe: Probe) -> str | None:
    """Installs the fast forward, or returns why not. It is checked, since `transformers` may change these layers."""
    decoder, config = backend.model.decoder, backend.model.decoder.config
    if config.model_type not in FAMILY or config.hidden_act != "silu" or getattr(config, "sliding_window", None):
        return f"the {backend.name} back end takes only Llama, Mistral and Qwen, with SiLU and no sliding window"
    decoder.forward = partial(_decoder, decoder)
    for layer in decoder.layers:
        layer.forward = partial(_layer, layer)
    with suppress(AttributeError, TypeError):
        if backend.matches(probe):
            return None
    for module in decoder, *decoder.layers:
        del module.forward
    return f"the {backend.name} back end didn't match the model's own code in a trial"


def _decoder(
    decoder: Any,
    *,
    position_ids: Tensor,
    sapwood_pass: TreePass,
    input_ids: Tensor | None = None,
    inputs_embeds: Tensor | None = None,
    **others: object,
) -> BaseModelOutputWithPast:
    hidden = (decoder.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds)[0]
    cos, sin = (x[0, :, None] for x in decoder.rotary_emb(hidden, position_ids))
    first, second = sin.chunk(2, -1)
    sin = torch.cat([-first, second], -1)  # so that RoPE's rotate_half is a roll
    if hidden.is_cpu and len(hidden) <= FEW_ROWS and not torch.is_grad_enabled():
        hidden = hidden.T.contiguous().T  # column-major: the layout that few-row matmuls return, and read fastest
    for layer in decoder.layers:
        hidden = layer(hidden, cos, sin, sapwood_pass)
    return BaseModelOutputWithPast(last_hidden_state=_norm(decoder.norm, hidden)[None])


def _layer(layer: Any, hidden: Tensor, cos: Tensor, sin: Tensor, tree: TreePass) -> Tensor:
    """hidden [nodes, hidden]; cos and sin [nodes, 1, dim]."""
    attention, mlp = layer.self_attn, layer.mlp
    normed = _norm(layer.input_layernorm, hidden)
    query, key, value = (
        _project(linear, normed).contiguous().view(len(hidden), -1, attention.head_dim)
        for linear in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    if hasattr(attention, "q_norm"):
        query, key = _norm(attention.q_norm, query), _norm(attention.k_norm, key)
    query, key = ((x * cos).addcmul_(x.roll(attention.head_dim // 2, -1), sin) for x in (query, key))
    attended = tree.attend(attention, query, key, value, AttentionSpec(attention.scaling, None, None))
    hidden = hidden + _project(attention.o_proj, attended.flatten(1))

    normed = _norm(layer.post_attention_layernorm, hidden)
    gate, up = _project(mlp.gate_proj, normed), _project(mlp.up_proj, normed)
    gated = recomputable(_Gate.apply(gate, up), _gate, gate, up) if torch.is_grad_enabled() else _gate(gate, up)
    return hidden + _project(mlp.down_proj, gated)


def _project(linear: AdaptedLinear, x: Tensor) -> Tensor:
    """Skips the module's reshaping and copy, unless tensor parallelism has put hooks on it."""
    return linear(x) if linear._forward_hooks or linear._forward_pre_hooks else linear.op(linear, x)


def _gate(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate).mul_(up)


def _norm(norm: Any, x: Tensor) -> Tensor:
    wide = x.detach().float()
    scale = torch.linalg.vecdot(wide, wide).div_(x.shape[-1]).add_(norm.variance_epsilon).rsqrt_()[..., None]
    factors = x, norm.weight, scale
    return recomputable(_Norm.apply(*factors), _scaled, *factors) if torch.is_grad_enabled() else _scaled(*factors)


def _scaled(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return (x * scale).to(x.dtype).mul_(weight)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, scale)
        return _scaled(x, weight, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        unit, grad_unit = x * scale, (grad * weight).float()
        along = torch.linalg.vecdot(unit, grad_unit)[..., None]
        grad_x = grad_unit.addcmul_(unit, along, value=-1 / x.shape[-1]).mul_(scale).to(x.dtype)
        return grad_x, (grad * unit).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _gate(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad, gate).mul_(up), silu(gate).mul_(grad)
