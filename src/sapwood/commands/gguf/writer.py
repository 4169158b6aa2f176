"""Writes the GGUF file: its sizes, tokenizer, chat template and tensors."""

import logging
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFWriter, LlamaFileType, RopeScalingType, TokenType

from sapwood.commands.gguf.modelfile import PLAIN_SAMPLING, temperature, write_modelfile
from sapwood.commands.gguf.prompts import Prompts
from sapwood.commands.gguf.source import Source, attention_interval, read_source
from sapwood.commands.gguf.tensors import converted_tensors
from sapwood.engine.model.ollama_keys import adds_bos
from sapwood.engine.model.pretrained import is_vision_language
from sapwood.runs.prompting import Prompting

log = logging.getLogger(__name__)

_TYPES = {
    torch.float32: (GGMLQuantizationType.F32, LlamaFileType.ALL_F32),
    torch.float16: (GGMLQuantizationType.F16, LlamaFileType.MOSTLY_F16),
    torch.bfloat16: (GGMLQuantizationType.BF16, LlamaFileType.MOSTLY_BF16),
}


def write(merged: Path, out: Path, prompting: Prompting) -> None:
    source = read_source(str(merged))
    prompts = Prompts(source.vocabulary, prompting)
    with closing(GGUFWriter(out / "model.gguf", source.architecture)) as writer:
        _add_sizes(writer, source)
        _add_rope(writer, source)
        _add_tokenizer(writer, source)
        _add_prompting(writer, prompts)
        _write_with_tensors(writer, merged, source)
    if is_vision_language(source.vocabulary.config):
        log.warning("The GGUF holds the text model alone, without the vision tower, so it takes no images.")
    for notice in write_modelfile(out, "./model.gguf", source, prompts):
        log.warning("%s", notice)


def _add_sizes(writer: GGUFWriter, source: Source) -> None:
    config = source.config
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(source.head_dim)
    writer.add_value_length(source.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if source.architecture == "qwen35moe":
        writer.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)
    else:
        writer.add_feed_forward_length(config.intermediate_size)
    if source.architecture.endswith("moe"):
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if source.is_hybrid:
        writer.add_full_attention_interval(attention_interval(config))
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)


def _add_rope(writer: GGUFWriter, source: Source) -> None:
    """Llama 3's scaling is a tensor instead."""
    rope = source.config.rope_parameters
    writer.add_rope_freq_base(rope["rope_theta"])
    if source.is_hybrid:
        writer.add_rope_dimension_count(int(source.head_dim * rope["partial_rotary_factor"]))
        writer.add_rope_dimension_sections([*rope.get("mrope_section", (11, 11, 10)), 0])  # `transformers`' default
    else:
        writer.add_rope_dimension_count(source.head_dim)
    if rope["rope_type"] in ("linear", "yarn"):
        original = rope.get("original_max_position_embeddings", source.config.max_position_embeddings)
        writer.add_rope_scaling_type(RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"] or source.config.max_position_embeddings / original)
        writer.add_rope_scaling_orig_ctx_len(original)


def _add_tokenizer(writer: GGUFWriter, source: Source) -> None:
    """Rows of the embeddings that the tokenizer has no token for get placeholders, which print as nothing."""
    tokenizer, size = source.vocabulary.tokenizer, source.config.vocab_size
    tokens, kinds = [f"[PAD{i}]" for i in range(size)], [TokenType.UNUSED] * size
    for text, i in tokenizer.get_vocab().items():
        tokens[i], kinds[i] = text, TokenType.NORMAL
    for i, added in tokenizer.added_tokens_decoder.items():
        kinds[i] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(source.pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges(source.merges)
    writer.add_add_bos_token(adds_bos(tokenizer))
    writer.add_add_eos_token(False)
    # Without one, llama.cpp takes token 11 for BOS.
    writer.add_bos_token_id(next(x for x in (tokenizer.bos_token_id, *source.vocabulary.eos_ids, 0) if x is not None))
    if tokenizer.pad_token_id is not None:
        writer.add_pad_token_id(tokenizer.pad_token_id)


def _add_prompting(writer: GGUFWriter, prompts: Prompts) -> None:
    writer.add_chat_template(prompts.jinja())
    # llama.cpp has three places for a token that ends a reply, and knows the usual ones by name. Ollama reads the list.
    places = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, token in zip(places, prompts.stop_ids, strict=False):
        add(token)
    writer.add_array("tokenizer.ggml.eos_token_ids", prompts.stop_ids)
    writer.add_sampling_temp(temperature(prompts.prompting))
    writer.add_sampling_top_k(PLAIN_SAMPLING["top_k"])
    writer.add_sampling_top_p(PLAIN_SAMPLING["top_p"])
    writer.add_sampling_min_p(PLAIN_SAMPLING["min_p"])


def _write_with_tensors(writer: GGUFWriter, merged: Path, source: Source) -> None:
    """The header lists every tensor's shape, so a first pass finds those. The second holds one tensor at a time."""
    weights = Counter[torch.dtype]()
    for name, tensor in converted_tensors(merged, source, shapes_only=True):
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.nbytes, _TYPES[tensor.dtype][0])
        weights[tensor.dtype] += tensor.numel()
    writer.add_file_type(_TYPES[weights.most_common(1)[0][0]][1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for _, tensor in converted_tensors(merged, source, shapes_only=False):
        writer.write_tensor_data(tensor.contiguous().view(torch.uint8).numpy())  # NumPy has no bf16
