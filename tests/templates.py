"""The real chat templates of today's models, read from the installed `trl` package, on tiny tokenizers."""

import re
from copy import deepcopy
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import pytest
import tiny
import torch
import transformers

FOLDER = Path(distribution("trl").locate_file("trl/chat_templates"))
FAMILIES = {
    "Qwen2.5": r"qwen2_5(_base|_v\d+)?",
    "Qwen2.5-VL": r"qwen2_5_vl",
    "Qwen3": r"qwen3(_v\d+|_thinking.*)?",
    "Qwen3-Instruct, Qwen3-VL": r"qwen3_(instruct.*|vl)",
    "Qwen3-Coder": r"qwen3_coder.*",
    "Qwen3.5, 3.6, 3.8": r"qwen3_\d.*",
    "Nemotron 3": r"nemotron_3.*",
    "GLM-4.5, 4.7, 5": r"glm.*",
    "Gemma 3": r"gemma3",
    "Gemma 4": r"gemma4.*",
    "gpt-oss": r"gptoss",
    "LFM2, LFM2.5": r"lfm2.*",
    "OLMo 3 Instruct": r"olmo3_instruct.*",
    "OLMo 3 Think": r"olmo3_think.*",
    "Llama 3.1, 3.2": r"llama3_[12].*",
    "Mistral Medium 3.5, Large 4": r"mistral_(medium|large).*",
    "DeepSeek-R1, V3": r"deepseek_r1.*|deepseekv3(_v[234])?",
    "DeepSeek-V3.1": r"deepseekv3_v[56]",
    "DeepSeek-V4.1": r"deepseekv4.*",
    "SmolLM2": r"smollm2",
}
"""Each family's files. Those named `_training` are TRL's own rewrites, which no checkpoint comes with."""
_NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
TEMPLATES = {family: [name for name in _NAMES if re.fullmatch(files, name)] for family, files in FAMILIES.items()}
QUICK = ("qwen3", "qwen3_5_think", "glm4_7", "gemma4", "gptoss", "lfm2_v2", "llama3_2", "deepseekv3_v5", "smollm2")
"""One of each kind, for CI."""
EVERY_TEMPLATE = [
    pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow)
    for names in TEMPLATES.values()
    for name in names
]

_SPECIAL = (
    r"<\|[\w\"]+\|>|<\|\w+>|<\w+\|>|<\uff5c[^<>\s]+\uff5c>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_turn>"
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value|function_calls)>"
)


@cache
def tokenizer_for(name):
    """The template's marks are single tokens, as in its real vocabulary. Its EOS is none of them."""
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = (FOLDER / f"{name}.jinja").read_text("utf-8")
    # LFM2's vocabulary has the marks of a call even where its template doesn't.
    unwritten = ["<|tool_call_start|>", "<|tool_call_end|>"] * name.startswith("lfm2")
    tokenizer.add_tokens(sorted({*re.findall(_SPECIAL, tokenizer.chat_template), *unwritten}))
    return tokenizer


def save_model(name, folder, says=None):
    """A random model with that template. With `says`, one whose every reply is that text, and then EOS."""
    tokenizer = deepcopy(tokenizer_for(name))
    tokenizer.add_tokens([says] if says else [])
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096, "num_hidden_layers": 1}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**tiny._DECODER | sizes)).requires_grad_(False)
    if says:
        word, (block,) = tokenizer.convert_tokens_to_ids(says), model.model.layers
        for weight in (block.self_attn.o_proj.weight, block.mlp.down_proj.weight, model.lm_head.weight):
            weight.zero_()
        was_said = (torch.arange(len(tokenizer)) == word).long()
        model.model.embed_tokens.weight.copy_(torch.nn.functional.one_hot(was_said, model.config.hidden_size))
        model.lm_head.weight[[word, tiny.EOS], [0, 1]] = 10
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
