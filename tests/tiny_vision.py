"""Tiny random checkpoints of the families that take images, with their real chat templates and processor classes."""

import json
from importlib.metadata import distribution

import tiny
import torch
import transformers

_QWEN_TOKENS = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_GEMMA_3_NAMES = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_GEMMA_4_NAMES = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
_GEMMA_4_NAMES |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
_TEXT = tiny._DECODER | {"vocab_size": 288, "head_dim": 16, "max_position_embeddings": 2048}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "initializer_range": 0.15}


def _qwen(model_type, template, text):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
    vision = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "patch_size": 4}
    if "qwen3_vl" in model_type:
        vision |= {"deepstack_visual_indexes": [0, 1]}
    pixels = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2}
    kind, limits = "Qwen3VLProcessor", {"size": {"shortest_edge": 64, "longest_edge": 128**2}}
    if model_type == "qwen2_5_vl":
        vision |= {"window_size": 16, "fullatt_block_indexes": [1]}
        kind, limits = "Qwen2_5_VLProcessor", {"min_pixels": 64, "max_pixels": 128**2}
    ids = {"image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"}
    ids |= {"vision_start_token_id": "<|vision_start|>", "vision_end_token_id": "<|vision_end|>"}
    config = {"text_config": _TEXT | text | {"rope_parameters": rope}, "vision_config": vision}
    return model_type, template, config, ids, _QWEN_TOKENS, {}, pixels | limits, {"processor_class": kind}


def _gemma3():
    text = _TEXT | {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
    vision = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 4}
    config = {"text_config": text | {"query_pre_attn_scalar": 16}, "vision_config": vision, "mm_tokens_per_image": 16}
    ids = {f"{name}_index": token for name, token in _GEMMA_3_NAMES.items()}
    pixels = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}}
    processor = {"processor_class": "Gemma3Processor", "image_seq_length": 16}
    return "gemma3", "gemma3", config, ids, ["<start_of_turn>", "<end_of_turn>"], _GEMMA_3_NAMES, pixels, processor


def _gemma4(text, model_type="gemma4"):
    text = _TEXT | {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 16} | text
    vision = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    vision |= {"patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 128}
    name = "Gemma4"
    if model_type == "gemma4_unified":
        vision = {"patch_size": 2, "pooling_kernel_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16}
        name = "Gemma4Unified"
    ids = {f"{name}_id": _GEMMA_4_NAMES[name] for name in ("boi_token", "eoi_token", "image_token", "audio_token")}
    pixels = {"image_processor_type": f"{name}ImageProcessor", "patch_size": 2, "pooling_kernel_size": 2}
    config, tokens = {"text_config": text, "vision_config": vision}, ["<|turn>", "<turn|>", "<|video|>"]
    pixels, processor = pixels | {"max_soft_tokens": 70}, {"processor_class": f"{name}Processor"}
    return model_type, "gemma4", config, ids, tokens, _GEMMA_4_NAMES, pixels, processor


_BIDIRECTIONAL = {"use_bidirectional_attention": "vision", "sliding_window": 144}
FAMILIES = {
    "qwen2_5_vl": _qwen("qwen2_5_vl", "qwen2_5_vl", {"num_attention_heads": 2}),
    "qwen3_vl": _qwen("qwen3_vl", "qwen3_vl", {"num_hidden_layers": 3}),
    "qwen3_vl_moe": _qwen("qwen3_vl_moe", "qwen3_vl", tiny._EXPERTS | {"num_hidden_layers": 3}),
    "qwen3_5": _qwen("qwen3_5", "qwen3_5_nothink", tiny._DELTA_NET),
    "qwen3_5_moe": _qwen(
        "qwen3_5_moe", "qwen3_5_nothink", tiny._DELTA_NET | tiny._EXPERTS | {"shared_expert_intermediate_size": 16}
    ),
    "gemma3": _gemma3(),
    # As the large ones are: bidirectional within an image, in sliding layers.
    "gemma4": _gemma4(_BIDIRECTIONAL | {"hidden_size_per_layer_input": 0}),
    # As E2B and E4B are: causal, with per-layer inputs, and layers that use an earlier one's keys.
    "gemma4_small": _gemma4(
        {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 288, "sliding_window": 9}
        | {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
        | {"layer_types": ["sliding_attention", "full_attention"] * 2}
    ),
    "gemma4_unified": _gemma4(_BIDIRECTIONAL, "gemma4_unified"),
}


def save_model(family, folder):
    """The chat template is kept only with the processor, as some published checkpoints keep it."""
    model_type, template, config, ids, tokens, names, pixels, processor = FAMILIES[family]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tiny.make_tokenizer().backend_tokenizer,
        bos_token="<s>",
        eos_token=tokens[1],
        pad_token="</s>",
        extra_special_tokens=names,
    )
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.add_tokens(["\n" * count for count in range(2, 6)])  # Gemma's tokenizer has each run as one token
    tokenizer.save_pretrained(folder)
    config = json.loads(json.dumps(config)) | {key: tokenizer.convert_tokens_to_ids(x) for key, x in ids.items()}
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.for_model(model_type, **config)
    )
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # as initialised, most heads forget within a token
            parameter.data.uniform_(-4, -1)
        elif not parameter.any():  # Gemma 3's projection of images starts at zero
            parameter.data.normal_(std=0.1)
    model.save_pretrained(folder)
    text = distribution("trl").locate_file(f"trl/chat_templates/{template}.jinja").read_text()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": text}))
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels | processor))
    (folder / "processor_config.json").write_text(json.dumps(processor))
    return folder
