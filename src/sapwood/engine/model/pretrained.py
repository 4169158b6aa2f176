"""Reads a pretrained model onto the best device, in the dtype that suits it."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.utils import logging as transformers_logging

from sapwood.core.errors import InputError, suggest
from sapwood.system.hub import loading

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """bf16 only where the hardware has it: emulated, it is several times slower than fp32."""
    if name == "auto":
        fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if fast else torch.float32
    if name not in _DTYPES:
        raise InputError(f"unknown dtype {name!r}. {suggest(name, ['auto', *_DTYPES])}")
    return _DTYPES[name]


def is_vision_language(config: Any) -> bool:
    """One that also loads as a plain language model is taken as that."""
    return hasattr(config, "vision_config") and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def load_processor(name: str) -> Any:
    with loading(name, "the processor of") as source:
        return transformers.AutoProcessor.from_pretrained(source, trust_remote_code=False)


def load_pretrained(name: str, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any]:
    """The model and its tokenizer. No code from the model's folder is run."""
    with loading(name) as source, ExitStack() as exits:
        if transformers_logging.is_progress_bar_enabled() and (Path(source).is_dir() or not sys.stderr.isatty()):
            transformers_logging.disable_progress_bar()  # there is no download to show, or nobody to show it to
            exits.callback(transformers_logging.enable_progress_bar)
        sees = is_vision_language(AutoConfig.from_pretrained(source, trust_remote_code=False))
        module, report = (AutoModelForImageTextToText if sees else AutoModelForCausalLM).from_pretrained(
            source, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name} is not a whole causal language model: it has no weights for {missing[0]}")
    if not tokenizer.encode("a", add_special_tokens=False):
        raise InputError(f"{name} has no tokenizer files")
    if getattr(module.config.get_text_config(), "attn_logit_softcapping", None):
        module.set_attn_implementation("eager")  # some versions' default attention silently drops the cap
    return module.to(device).eval().requires_grad_(False), tokenizer
