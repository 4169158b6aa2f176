"""Qwen3.5's norms and SwiGLU as Triton kernels. Its own code takes several passes in fp32 for each, and saves them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from sapwood.engine.backends.cuda.layer_kernels import CudaLayerOps, fused_gate, fused_norm

FAMILY = {"qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"}


def hybrid_forwards(decoder: Any) -> dict[nn.Module, Callable[..., Any]]:
    if decoder.config.model_type not in FAMILY or decoder.config.hidden_act != "silu":
        return {}
    by_suffix: dict[str, Callable[..., Tensor]] = {"RMSNorm": _norm, "RMSNormGated": _gated_norm, "MLP": _mlp}
    return {
        module: partial(forward, module)
        for module in decoder.modules()
        for suffix, forward in by_suffix.items()
        if type(module).__name__.endswith(suffix)
    }


def _norm(norm: Any, x: Tensor) -> Tensor:
    return fused_norm(x, 1 + norm.weight.float(), norm.eps)


def _gated_norm(norm: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
    return fused_gate(gate, fused_norm(hidden_states, norm.weight, norm.variance_epsilon))


def _mlp(mlp: Any, x: Tensor) -> Tensor:
    gate, up = CudaLayerOps().project([mlp.gate_proj, mlp.up_proj], x.flatten(0, -2))
    return mlp.down_proj(fused_gate(gate, up)).view_as(x)
