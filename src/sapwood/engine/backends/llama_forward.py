"""The hand-tuned pass of the Llama family: the same maths in fewer operations, with less kept for backward.

It replaces only the `forward` of the decoder and of its layers, so parameters, and hooks on layers, stay as they are.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu
from transformers.modeling_outputs import BaseModelOutputWithPast

from sapwood.engine.backends.cpu.matmul import THIN
from sapwood.engine.backends.generic.attention import Rule
from sapwood.engine.backends.generic.tree_forward import Pass
from sapwood.engine.model.linear import AdaptedLinear, remakeable

FAMILY = {"llama", "mistral", "qwen2", "qwen3"}


def is_llama(decoder: Any) -> bool:
    config = decoder.config
    return config.model_type in FAMILY and config.hidden_act == "silu" and not getattr(config, "sliding_window", None)


def tune(decoder: Any) -> None:
    decoder.forward = partial(_decoder, decoder)
    for layer in decoder.layers:
        layer.forward = partial(_layer, layer)


def untune(decoder: Any) -> None:
    for module in decoder, *decoder.layers:
        del module.forward


def _decoder(
    decoder: Any,
    *,
    position_ids: Tensor,
    sapwood_pass: Pass,
    input_ids: Tensor | None = None,
    inputs_embeds: Tensor | None = None,
    **others: object,
) -> BaseModelOutputWithPast:
    hidden = (decoder.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds)[0]
    cos, sin = (x[0, :, None] for x in decoder.rotary_emb(hidden, position_ids))
    first, second = sin.chunk(2, -1)
    sin = torch.cat([-first, second], -1)  # so that a rotation is a roll
    if hidden.is_cpu and len(hidden) <= THIN and not torch.is_grad_enabled():
        hidden = hidden.T.contiguous().T  # the layout that thin products give, and take fastest
    for layer in decoder.layers:
        hidden = layer(hidden, cos, sin, sapwood_pass)
    return BaseModelOutputWithPast(last_hidden_state=_norm(decoder.norm, hidden)[None])


def _layer(layer: Any, hidden: Tensor, cos: Tensor, sin: Tensor, tree: Pass) -> Tensor:
    """hidden [nodes, hidden]; cos and sin [nodes, 1, dim]."""
    attention, mlp, project = layer.self_attn, layer.mlp, tree.projector or _project
    normed = _norm(layer.input_layernorm, hidden)
    query, key, value = (
        project(linear, normed).contiguous().view(len(hidden), -1, attention.head_dim)
        for linear in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    if hasattr(attention, "q_norm"):
        query, key = _norm(attention.q_norm, query), _norm(attention.k_norm, key)
    query, key = ((x * cos).addcmul_(x.roll(attention.head_dim // 2, -1), sin) for x in (query, key))
    attended = tree.attend(query, key, value, Rule(attention.scaling, None, None))
    hidden = hidden + project(attention.o_proj, attended.flatten(1))

    normed = _norm(layer.post_attention_layernorm, hidden)
    gate, up = project(mlp.gate_proj, normed), project(mlp.up_proj, normed)
    gated = remakeable(_Gate.apply(gate, up), _gate, gate, up) if torch.is_grad_enabled() else _gate(gate, up)
    return hidden + project(mlp.down_proj, gated)


def _project(linear: AdaptedLinear, x: Tensor) -> Tensor:
    return linear(x) if linear._forward_hooks or linear._forward_pre_hooks else linear.project(x)


def _gate(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate).mul_(up)


def _norm(norm: Any, x: Tensor) -> Tensor:
    wide = x.detach().float()
    scale = torch.linalg.vecdot(wide, wide).div_(x.shape[-1]).add_(norm.variance_epsilon).rsqrt_()[..., None]
    factors = x, norm.weight, scale
    return remakeable(_Norm.apply(*factors), _scaled, *factors) if torch.is_grad_enabled() else _scaled(*factors)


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
