"""Saves a model with random weights, and a tokenizer of words and digits, so that a benchmark needs no download."""

import re

import torch
import transformers
import workloads
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

QWEN3_600M = {
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "tie_word_embeddings": True,
}
QWEN3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "tie_word_embeddings": False,
}
"""How it differs from the 0.6B."""
QWEN3_4B = QWEN3_8B | {"hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True}
QWEN3_5_135M = {
    "vocab_size": 49_152,
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 6,
    "linear_num_value_heads": 6,
    "tie_word_embeddings": True,
}
"""Qwen3.5's design at SmolLM2-135M's size: three gated DeltaNet layers, with heads of 128, to each of attention."""
QWEN3_5_4B = QWEN3_5_135M | {
    "vocab_size": 248_320,
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def save(folder: str, **changes: int) -> None:
    """`changes` are to Qwen3-0.6B's shape."""
    _save(folder, _qwen3(changes))


def save_outline(folder: str, **changes: int) -> None:
    """The same with no weights, for the meta device."""
    (config := _qwen3(changes)).save_pretrained(folder)
    _save_tokenizer(folder, config)


def _qwen3(changes: dict[str, int]) -> transformers.PreTrainedConfig:
    return transformers.Qwen3Config(**QWEN3_600M | changes, eos_token_id=0, pad_token_id=0)


def save_hybrid(folder: str, **changes: int) -> None:
    _save(folder, transformers.Qwen3_5TextConfig(**QWEN3_5_135M | changes, eos_token_id=0, pad_token_id=0))


def _save(folder: str, config: transformers.PreTrainedConfig) -> None:
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):  # a CPU takes minutes to draw 8 billion
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    _save_tokenizer(folder, config)


def _save_tokenizer(folder: str, config: transformers.PreTrainedConfig) -> None:
    known = re.findall(r"[^\W\d]+|\S", str([workloads.prompts(name, 9) for name in ("classify", "reason")]))
    words = ["</s>", "<unk>", *sorted({*known, "assistant"})]
    words += [f"w{number}" for number in range(config.vocab_size - len(words))]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Whitespace(), pre_tokenizers.Digits(True)])
    tokenizer.decoder = decoders.WordPiece()
    names = {"eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>", "chat_template": TEMPLATE}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names).save_pretrained(folder)
