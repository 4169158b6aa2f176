"""Reads a pretrained `transformers` model, and writes one with trained weights merged in."""

import shutil
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.utils import cached_file
from transformers.utils import logging as transformers_logging

from sapwood.core.errors import InputError
from sapwood.engine.model.device import dtype_name
from sapwood.engine.model.weights import Weights, lora_names, match_permissions
from sapwood.system.hub import loading

_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)


def is_vision_language(config: Any) -> bool:
    """Whether the checkpoint has a vision tower. One that names a text-only class was saved without it."""
    if getattr(config, "vision_config", None) is None:
        return False
    text = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    whole = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    return text in (None, whole) or (whole is not None and text.__name__ not in (config.architectures or ()))


def load_processor(name: str) -> Any:
    with loading(name, "the processor of") as source:
        return transformers.AutoProcessor.from_pretrained(source, trust_remote_code=False)


def load_pretrained(name: str, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any]:
    """The model and its tokenizer. No code from the model's folder is run. On `meta`, no weights are read."""
    with loading(name) as source, ExitStack() as exits:
        if transformers_logging.is_progress_bar_enabled() and (Path(source).is_dir() or not sys.stderr.isatty()):
            transformers_logging.disable_progress_bar()  # there is no download, or no terminal to show it on
            exits.callback(transformers_logging.enable_progress_bar)
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        kind = AutoModelForImageTextToText if is_vision_language(config) else AutoModelForCausalLM
        if device.type == "meta":
            with device:
                module, missing = kind.from_config(config, dtype=dtype, trust_remote_code=False), []
        else:
            module, report = kind.from_pretrained(
                source, dtype=dtype, trust_remote_code=False, output_loading_info=True
            )
            missing = report["missing_keys"]
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if missing:
        raise InputError(f"{name} is not a whole causal language model: it has no weights for {min(missing)}")
    if not tokenizer.encode("a", add_special_tokens=False):
        raise InputError(f"{name} has no tokenizer files")
    if getattr(module.config.get_text_config(), "attn_logit_softcapping", None):
        module.set_attn_implementation("eager")  # some versions' default attention silently drops the cap
    try:
        return module.to(device).eval().requires_grad_(False), tokenizer
    except torch.OutOfMemoryError:
        size = f"{module.get_memory_footprint() / 1e9:.1f} GB in {dtype_name(dtype)}"
    raise InputError(  # outside the handler, whose traceback would keep the part that was moved on the device
        f"the weights of {name} take {size}, which is more than {device} has free. Choose a smaller model, or shard "
        "this one over several GPUs with cluster.fsdp."
    )


@torch.no_grad()
def write_merged(base_model: str, weights: Weights, folder: Path) -> None:
    """Written in fp32: rounding the sum to half precision can lose most of a small update."""
    module, tokenizer = load_pretrained(base_model, torch.device("cpu"), torch.float32)
    if weights.lora is None:
        for name, parameter in module.named_parameters():
            parameter.copy_(weights.tensors[name])
    else:
        for name in weights.lora.layers:
            layer = module.get_submodule(name)
            down, up = (weights.tensors[key].cpu() for key in lora_names(name))
            update = up @ down * (weights.lora.alpha / weights.lora.rank)
            if layer.weight is module.get_input_embeddings().weight:
                # The adapter changed the head but not the embeddings, so they must be untied.
                module.config.tie_word_embeddings = module.config.get_text_config().tie_word_embeddings = False
            is_transposed = not isinstance(layer, nn.Linear)
            layer.weight = nn.Parameter(layer.weight + (update.T if is_transposed else update))
    try:
        module.save_pretrained(folder)
    except SafetensorError as error:  # safetensors reports a full disk this way
        raise OSError(str(error)) from error
    tokenizer.save_pretrained(folder)
    if getattr(module.config, "sub_configs", None):
        _copy_processor_files(base_model, folder)
    match_permissions(folder)


def _copy_processor_files(name: str, folder: Path) -> None:
    """They are copied, since loading a processor can need torchvision."""
    with loading(name, "the processor of") as source:
        found = [cached_file(source, file, _raise_exceptions_for_missing_entries=False) for file in _PROCESSOR_FILES]
    for path in filter(None, found):
        shutil.copyfile(path, folder / Path(path).name)
