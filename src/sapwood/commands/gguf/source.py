"""Reads a model's config and tokenizer, and refuses what llama.cpp would compute or tokenize differently."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sapwood.core.errors import InputError
from sapwood.engine.model.quantization import is_four_bit, stored_quantization
from sapwood.engine.model.vocabulary import Vocabulary, load_vocabulary

_ARCHITECTURES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5": "qwen35",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe": "qwen35moe",
    "qwen3_5_moe_text": "qwen35moe",
}
_FIXED_IN_LLAMA_CPP = {
    "hidden_act": "silu",
    "use_sliding_window": False,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
_FIXED_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale_all_dim": None}

_LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_2 = _LLAMA_3.replace("{1,3}", "")
_QWEN_3_5 = _QWEN_2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_PRE_TOKENIZERS: dict[tuple[tuple[str, ...], bool], str] = {
    (("GPT-2's words",), False): "gpt-2",
    (("digits", "GPT-2's words"), False): "smollm",
    ((_LLAMA_3, "bytes"), True): "llama-bpe",
    ((_LLAMA_3, "bytes"), False): "dbrx",
    ((_QWEN_2, "bytes"), False): "qwen2",
    ((_QWEN_3_5, "bytes"), False): "qwen35",
}
"""llama.cpp's name for each, by the steps that split the text and by `ignore_merges`."""


class Unsupported(InputError):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__(
            f"can't write {name} as GGUF: {cause}. Export it with --merge, and try llama.cpp's convert_hf_to_gguf.py "
            "on that folder."
        )


@dataclass(frozen=True)
class Source:
    vocabulary: Vocabulary
    architecture: str
    """llama.cpp's name for it."""
    pre_tokenizer: str
    merges: list[str]

    @property
    def config(self) -> Any:
        return self.vocabulary.config.get_text_config()

    @property
    def is_hybrid(self) -> bool:
        """Whether gated DeltaNet layers take turns with attention, as in Qwen3.5."""
        return self.architecture.startswith("qwen35")

    @property
    def head_dim(self) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads


def read_source(name: str) -> Source:
    vocabulary = load_vocabulary(name, None)
    if (kind := vocabulary.config.model_type) not in _ARCHITECTURES:
        raise Unsupported(name, f"its architecture is {kind}, and not Llama, Qwen2, Qwen3 or Qwen3.5")
    if not hasattr(vocabulary.tokenizer, "backend_tokenizer"):
        raise Unsupported(name, "its tokenizer is not a byte-level BPE")
    # Not tokenizer.json: `transformers` rebuilds some tokenizers as it loads them, and training used the rebuilt one.
    tokenizer = json.loads(vocabulary.tokenizer.backend_tokenizer.to_str())
    for cause in _tokenizer_faults(tokenizer):
        raise Unsupported(name, cause)
    steps = tuple(map(_describe_step, _steps(tokenizer["pre_tokenizer"], "pretokenizers")))
    if (pre_tokenizer := _PRE_TOKENIZERS.get((steps, tokenizer["model"]["ignore_merges"]))) is None:
        raise Unsupported(name, "its tokenizer splits text unlike those of GPT-2, SmolLM2, Llama 3 and Qwen")
    merges = [" ".join(pair) for pair in tokenizer["model"]["merges"]]
    source = Source(vocabulary, _ARCHITECTURES[kind], pre_tokenizer, merges)
    for cause in _config_faults(source):
        raise Unsupported(name, cause)
    return source


def attention_interval(config: Any) -> int:
    """In a hybrid model, every so many layers is full attention."""
    return [*config.layer_types, "full_attention"].index("full_attention") + 1


def _config_faults(source: Source) -> Iterator[str]:
    config, rope = source.config, source.config.rope_parameters
    if (method := stored_quantization(source.vocabulary.config)) and not is_four_bit(method):
        yield f"its weights are quantised with {method}"
    if (known := max(source.vocabulary.tokenizer.get_vocab().values()) + 1) > config.vocab_size:
        yield f"its tokenizer has {known} tokens, and its embeddings only {config.vocab_size}"
    is_llama = source.architecture == "llama"
    fixed = _FIXED_IN_LLAMA_CPP | ({} if is_llama else {"attention_bias": False})
    if source.architecture == "qwen2":
        fixed["head_dim"] = config.hidden_size // config.num_attention_heads
    if source.is_hybrid:
        fixed["linear_value_head_dim"] = config.linear_key_head_dim
        interval = attention_interval(config)
        if any((kind == "full_attention") != (i % interval == 0) for i, kind in enumerate(config.layer_types, 1)):
            yield "its layer_types don't repeat at a fixed interval"
    if rope["rope_type"] == "yarn":
        fixed |= _FIXED_YARN
    for key, needed in fixed.items():
        if (given := rope.get(key, getattr(config, key, None))) not in (None, needed):
            yield f"its config has {key}: {json.dumps(given)}, where llama.cpp assumes {json.dumps(needed)}"
    if rope["rope_type"] not in ("default", "linear", "yarn", *["llama3"] * is_llama):
        yield f"its RoPE type is {rope['rope_type']}"


def _tokenizer_faults(tokenizer: dict[str, Any]) -> Iterator[str]:
    model = tokenizer["model"]
    if model["type"] != "BPE" or model["byte_fallback"]:
        yield "its tokenizer is not a byte-level BPE (Llama 2's SentencePiece, for one, is not)"
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        yield "its tokenizer marks where words begin or end"
    for step in _steps(tokenizer["normalizer"], "normalizers"):
        if step["type"] != "NFC":  # Qwen's. llama.cpp lacks it too, but nearly all text is in that form already.
            yield f"its tokenizer normalises text with {step['type']}"
    for token in tokenizer["added_tokens"]:
        if token["lstrip"] or token["rstrip"] or token["single_word"]:
            yield f"its token {token['content']!r} depends on the spaces around it"


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if part is None:
        return []
    return [step for each in part[key] for step in _steps(each, key)] if part["type"] == "Sequence" else [part]


def _describe_step(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "GPT-2's words" if step["use_regex"] else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": str(regex)}}:
            return regex
    return "unknown"
