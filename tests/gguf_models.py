"""Tiny random models of each family that GGUF export takes, with real chat templates and the family's tokenizer."""

import json
from functools import cache

import templates
import tiny
import torch
import transformers
from gguf_programs import AWKWARD
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN_2
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN_3_5

_LLAMA_3 = TikTokenConverter().pattern
_AS_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
_SIZES = tiny._DECODER | {"hidden_size": 64, "intermediate_size": 96, "initializer_range": 0.1}
_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_HYBRID = tiny._DELTA_NET | {"head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
_HYBRID |= {"linear_num_value_heads": 6, "rope_parameters": {"rope_theta": 50.0, "mrope_section": [2, 1, 1]}}
_HYBRID_EXPERTS = _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 64}


def _rope(kind="default", **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 300.0, **more}}


_YARN = _rope("yarn", factor=4.0, original_max_position_embeddings=128)
_LLAMA_3_ROPE = _rope(
    "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
)
FAMILIES = {
    "smollm2": ("llama", "smollm", "smollm2", _rope() | {"tie_word_embeddings": True}),
    "llama3": ("llama", "llama-bpe", "llama3_1", _LLAMA_3_ROPE),
    "biased_llama": ("llama", "gpt-2", None, _rope("linear", factor=2.0) | {"attention_bias": True, "mlp_bias": True}),
    "wide_heads": ("llama", "dbrx", "llama3", {"head_dim": 32}),
    "qwen2": ("qwen2", "qwen2", "qwen2_5", _rope()),
    "qwen2_yarn": ("qwen2", "qwen2", "qwen2_5", _YARN),
    "qwen3": ("qwen3", "qwen2", "qwen3", _rope() | {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3_yarn": ("qwen3", "qwen2", "qwen3", _YARN | {"head_dim": 32}),
    "qwen3_moe": ("qwen3_moe", "qwen2", "qwen3_thinking_2507", _EXPERTS | {"norm_topk_prob": True}),
    "qwen3_5": ("qwen3_5", "qwen35", "qwen3_5_think", _HYBRID),
    "qwen3_5_text": ("qwen3_5_text", "qwen35", "qwen3_5_nothink", _HYBRID | {"tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe", "qwen35", "qwen3_6", _HYBRID_EXPERTS),
}
"""The model type, llama.cpp's name for the pre-tokenizer, the chat template, and the config."""


@cache
def _trained():
    """Merges that were learnt on unsplit text, so that a split in the wrong place changes the tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = _AS_BYTES
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=_AS_BYTES.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([x for name, some in AWKWARD.items() if "special" not in name for x in some], trainer)
    return tokenizer.get_vocab(), [tuple(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]]


def _core(kind, vocabulary, merges):
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=kind == "llama-bpe"))
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if regex := {"llama-bpe": _LLAMA_3, "dbrx": _LLAMA_3, "qwen2": QWEN_2, "qwen35": QWEN_3_5}.get(kind):
        steps = [pre_tokenizers.Split(Regex(regex), "isolated"), _AS_BYTES]
    else:
        steps = [pre_tokenizers.Digits(individual_digits=True), words] if kind == "smollm" else [words]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    if kind.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def make_tokenizer(kind, template, bpe=None):
    core = _core(kind, *(bpe or _trained()))
    if kind in ("llama-bpe", "dbrx"):
        names = {"bos_token": (bos := "<|begin_of_text|>"), "eos_token": "<|eot_id|>"}
        core.add_special_tokens([*names.values(), "<|start_header_id|>", "<|end_header_id|>"])
        core.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, core.token_to_id(bos))])
    else:
        names = {"pad_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
        core.add_special_tokens([*names.values(), "<|im_start|>"])
        core.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"] * kind.startswith("qwen"))
    source = template and (templates.FOLDER / f"{template}.jinja").read_text("utf-8")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=source, **names)


def save_model(family, folder, dtype=torch.float32, bpe=None, **changes):
    """Its vocabulary is padded. Padding and halves of characters, which servers hold back, are never the likeliest."""
    model_type, pre_tokenizer, template, own = FAMILIES[family]
    tokenizer = make_tokenizer(pre_tokenizer, template, bpe)
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    settings, kind = (
        _SIZES | ids | {"vocab_size": len(tokenizer) + 9} | own | changes,
        transformers.AutoModelForCausalLM,
    )
    if model_type in ("qwen3_5", "qwen3_5_moe"):
        vision = tiny.ARCHITECTURES["qwen3_5"][1]["vision_config"] | {"out_hidden_size": 64}
        settings, kind = {"text_config": settings, "vision_config": vision}, transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(model_type, **settings)).requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(-4, -1)
        elif parameter.ndim == 1:  # norms and biases start out uniform, which would hide a wrong order
            parameter += 0.2 * torch.randn_like(parameter)
    texts = [tokenizer.decode([i]) for i in range(len(model.lm_head.weight))]
    model.lm_head.weight[[not (text and text.isprintable() and text.isascii()) for text in texts]] *= 0.1
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def load(folder):
    sees = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def logprobs(folder, prompt, reply):
    """Plain `transformers`' log-probs before each token of the reply: [reply, vocabulary]."""
    return load(folder)(torch.tensor([[*prompt, *reply]])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
