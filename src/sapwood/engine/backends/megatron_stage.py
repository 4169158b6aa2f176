"""Megatron's `GPTModel` as a stage of a `transformers` decoder, with attention over the prefix tree."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from sapwood.core.records import Share
from sapwood.engine.backends.generic.attention import AttentionSpec
from sapwood.engine.backends.generic.tree_backend import TreePass
from sapwood.engine.backends.llama_forward import layer_inputs
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.checkpointing import checkpoint_layers


@dataclass(frozen=True)
class _Tree:
    """Megatron hands this to each layer's attention, in the place of a mask."""

    tree_pass: TreePass
    cos: Tensor
    sin: Tensor


class _TreeAttention(nn.Module):
    """It applies RoPE too, since Megatron's takes a token's row for its position, and in a tree the two differ."""

    def __init__(self, config: Any, **others: Any) -> None:
        super().__init__()
        self._spec = AttentionSpec(config.kv_channels**-0.5, None, None)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, tree: _Tree, **others: Any) -> Tensor:
        """query, key and value are [nodes, 1, heads, dim]. Returns [nodes, 1, heads * dim]."""
        query, key = (x[:, 0] * tree.cos + x[:, 0].roll(x.shape[3] // 2, 2) * tree.sin for x in (query, key))
        query, key, value = (x.contiguous() for x in (query, key, value[:, 0]))
        return tree.tree_pass.attend(self, query, key, value, self._spec).flatten(1)[:, None]


def install_stage(model: Model, tensor: Share, pipeline: Share) -> Any:
    """Makes the model's decoder run this rank's stage. Returns the `GPTModel`, whose parameters have no memory yet."""
    config, decoder = model.module.config, model.decoder
    attention = decoder.layers[0].self_attn
    settings = TransformerConfig(
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        ffn_hidden_size=config.intermediate_size,
        num_attention_heads=config.num_attention_heads,
        num_query_groups=config.num_key_value_heads,
        kv_channels=attention.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=config.rms_norm_eps,
        qk_layernorm=hasattr(attention, "q_norm"),
        gated_linear_unit=True,
        activation_func=nn.functional.silu,
        add_bias_linear=False,
        add_qkv_bias=attention.q_proj.bias is not None,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=tensor.count,
        pipeline_model_parallel_size=pipeline.count,
        params_dtype=model.dtype,
        pipeline_dtype=model.dtype,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # it has no experts, but refuses variable lengths with the default
        calculate_per_token_loss=True,  # or the schedule would divide the loss by the number of micro-batches
        use_cpu_initialization=True,
        perform_initialization=False,
    )
    spec = get_gpt_layer_local_spec(normalization="RMSNorm", qk_layernorm=settings.qk_layernorm)
    spec.submodules.self_attention.submodules.core_attention = _TreeAttention
    ends = {"pre_process": pipeline.index == 0, "post_process": pipeline.index == pipeline.count - 1}
    with torch.device("meta"):
        gpt = GPTModel(settings, spec, config.vocab_size, model.context, position_embedding_type="none", **ends)
    checkpoint_layers(gpt.decoder.layers, lambda: model.recomputes)

    def forward(*, input_ids: Tensor, position_ids: Tensor, sapwood_pass: TreePass, **others: object) -> Any:
        hidden = gpt.embedding(input_ids, position_ids) if gpt.pre_process else gpt.decoder.input_tensor
        if gpt.pre_process and (pad := decoder.embed_tokens.padding_idx) is not None:
            hidden = hidden.where(input_ids.T[..., None] != pad, hidden.detach())  # as `transformers` doesn't train it
        tree = _Tree(sapwood_pass, *layer_inputs(decoder, hidden, position_ids)[1:])
        return BaseModelOutputWithPast(last_hidden_state=gpt.decoder(hidden_states=hidden, attention_mask=tree))

    decoder.forward = forward
    return gpt
