"""A real chat template for each way of writing tool calls, on the tests' tiny tokenizers."""

import sys
from functools import cache
from pathlib import Path

from sapwood.chat.template import ChatTemplate

sys.path.append(str(Path(__file__).parents[2] / "tests"))

NAMES = (
    *("qwen3", "qwen3_5_think", "glm4_7", "gemma4", "gptoss", "lfm2", "lfm2_v2", "olmo3_instruct", "llama3_2"),
    *("mistral_medium_3_5", "deepseekv3_v5", "deepseekv4_1_flash", "smollm2"),
)


@cache
def tokenizer_for(name):
    import templates  # it imports torch, which the process that only makes inputs doesn't need

    return templates.tokenizer_for(name)


@cache
def template_for(name) -> ChatTemplate:
    return ChatTemplate(tokenizer_for(name), [tokenizer_for(name).eos_token_id])
