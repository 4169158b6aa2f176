"""Tiny checkpoints in the forms that people have them in: multimodal, 4-bit, and with an adapter from PEFT."""

from functools import cache
from unittest.mock import patch

import peft
import tiny
import torch
import transformers

_TEXT, _DELTA_NET = tiny.ARCHITECTURES["qwen2"][1], tiny.ARCHITECTURES["qwen3_5_moe"][1]
_QWEN_TOWER = tiny.ARCHITECTURES["qwen3_5"][1]["vision_config"]
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_GEMMA_4 = _TEXT | {"head_dim": 8, "global_head_dim": 8, "vocab_size_per_layer_input": tiny.VOCAB}
_GEMMA_4 |= {"hidden_size_per_layer_input": 8, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA_4 |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "whole_qwen3_5_moe": ("qwen3_5_moe", {"text_config": _DELTA_NET, "vision_config": _QWEN_TOWER}),
    "qwen3_vl": (
        "qwen3_vl",
        {
            "text_config": _TEXT | {"head_dim": 16, "rope_parameters": _ROPE | {"mrope_section": [4, 2, 2]}},
            "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]},
        },
    ),
    "qwen2_5_vl": (
        "qwen2_5_vl",
        {
            "text_config": _TEXT | {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}},
            "vision_config": _QWEN_TOWER,
        },
    ),
    "gemma3": (
        "gemma3",
        {"text_config": _TEXT | {"head_dim": 8}, "vision_config": _TOWER | {"image_size": 32, "patch_size": 8}}
        | {"mm_tokens_per_image": 4},
    ),
    "gemma4": (
        "gemma4",
        {"text_config": _GEMMA_4, "vision_config": _TOWER | {"head_dim": 8, "num_key_value_heads": 2}},
    ),
    "mistral3": ("mistral3", {"text_config": _TEXT | {"model_type": "mistral"}, "vision_config": _TOWER}),
    "llama4": (
        "llama4_text",
        _TEXT | {"head_dim": 8, "num_local_experts": 4, "intermediate_size_mlp": 48, "attn_temperature_tuning": False},
    ),
    "glm4_moe": (
        "glm4_moe",
        _TEXT | {"head_dim": 8, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    ),
}
_PROJECTOR = {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16, "intermediate_size": 64}
FAMILIES["whole_llama4"] = "llama4", {"text_config": FAMILIES["llama4"][1], "vision_config": _TOWER | _PROJECTOR}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
IDS = torch.arange(5, 20)[None]


@cache
def import_bitsandbytes():
    """Online, its import looks for a kernel on the hub."""
    with patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        import bitsandbytes  # noqa: F401


def save(family, folder, dtype=torch.float32):
    """`family` may also be one of `tiny`'s architectures."""
    with patch.dict(tiny.ARCHITECTURES, FAMILIES):
        tiny.save_model(family, folder)
    if dtype != torch.float32:
        load(folder, dtype=dtype).save_pretrained(folder)
    return folder


def load(folder, **options):
    """As the class that the checkpoint names."""
    import_bitsandbytes()
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model = kind.from_pretrained(folder, **{"dtype": torch.float32} | options)
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):  # that kernel rounds to bf16, and has no backward
            layer.support_avx512bf16_for_cpu = False
    return model


def load_in_four_bits(folder, **settings):
    import_bitsandbytes()
    return load(folder, quantization_config=transformers.BitsAndBytesConfig(**NF4 | settings))


def save_in_four_bits(source, folder, **settings):
    load_in_four_bits(source, **settings).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


def with_adapter(base, folder):
    return peft.PeftModel.from_pretrained(base, folder, is_trainable=True).eval()


def save_peft_adapter(base, folder, **settings):
    """Returns PEFT's model, with a random adapter."""
    torch.manual_seed(0)
    settings = {"r": 4, "lora_alpha": 6, "init_lora_weights": False, "task_type": "CAUSAL_LM"} | settings
    model = peft.get_peft_model(base, peft.LoraConfig(**settings)).eval()
    model.save_pretrained(folder)
    return model


def assert_same_logprobs(client, plain, atol=1e-4):
    datum = tiny.next_token_datum(IDS[0].tolist())
    with torch.no_grad():
        torch.testing.assert_close(
            client.forward([datum]).logprobs[0], tiny.plain_logprobs(plain, datum), atol=atol, rtol=0
        )
