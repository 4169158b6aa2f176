"""Reads a pretrained `transformers` model, as the class that its checkpoint names."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, PreTrainedModel
from transformers.utils import logging as transformers_logging

from sapwood.config.peft_adapter import is_adapter
from sapwood.core.errors import InputError
from sapwood.engine.model.device import dtype_name
from sapwood.engine.model.quantization import loading_options
from sapwood.system.hub import loading


def is_vision_language(config: Any) -> bool:
    """Whether the checkpoint has a vision tower. One that names a text-only class was saved without it."""
    if getattr(config, "vision_config", None) is None:
        return False
    text = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    whole = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    return text in (None, whole) or (whole is not None and text.__name__ not in (config.architectures or ()))


def auto_class(config: Any) -> Any:
    return AutoModelForImageTextToText if is_vision_language(config) else AutoModelForCausalLM


def has_text_class(config: Any) -> bool:
    """Whether a checkpoint with a tower also loads as a causal language model."""
    return is_vision_language(config) and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def text_decoder(module: Any) -> Any:
    """The part that turns text into last hidden states. Llama 4 holds it inside a whole causal LM."""
    if is_vision_language(module.config):
        module = module.get_decoder()
        if not hasattr(module, "lm_head"):
            return module
    return next((child for child in module.children() if isinstance(child, PreTrainedModel)), module.base_model)


@contextmanager
def without_progress_bars() -> Iterator[None]:
    was_enabled = transformers_logging.is_progress_bar_enabled()
    if was_enabled:
        transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            transformers_logging.enable_progress_bar()


def _shows_download(source: str) -> bool:
    return sys.stderr.isatty() and not Path(source).is_dir()


def _is_needed_advice(record: logging.LogRecord) -> bool:
    """`transformers` calls these functions slow without other packages. The probe would set that off, though the
    `cuda` back end has its own kernels for them, and a CPU can't use those packages.
    """
    return not re.match(r"`(causal_conv1d_fn|\w+_gated_delta_rule)` is falling back", record.getMessage())


def load_config(name: str) -> Any:
    if any(Path(name).glob("weights-*.safetensors")) and (Path(name) / "trainer_state.json").is_file():
        raise InputError(f"{name} is a sharded checkpoint. Give it as model.init_from, or `sapwood export` it first.")
    with loading(name) as source:
        return AutoConfig.from_pretrained(source, trust_remote_code=False)


def checkpoint_dtype(name: str) -> torch.dtype:
    config = load_config(name)
    if (dtype := config.dtype or config.get_text_config().dtype) is None:
        raise InputError(f"the config.json of {name} gives no dtype to keep")
    return dtype


def _read(kind: Any, source: str, dtype: torch.dtype, options: dict[str, Any]) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that its files lack."""
    try:
        module, report = kind.from_pretrained(
            source, dtype=dtype, trust_remote_code=False, output_loading_info=True, **options
        )
    except torch.OutOfMemoryError:  # only a 4-bit model is read straight to the device
        raise ValueError("even in 4 bits, its weights take more than the GPU has free") from None
    return module, report["missing_keys"]


def load_tokenizer(name: str) -> Any:
    with loading(name) as source:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if not tokenizer.encode("a", add_special_tokens=False):
        raise InputError(f"{name} has no tokenizer files")
    return tokenizer


def ready_for_engine(module: Any) -> Any:
    logging.getLogger("transformers.integrations.hub_kernels").addFilter(_is_needed_advice)
    if getattr(module.config.get_text_config(), "attn_logit_softcapping", None):
        module.set_attn_implementation("eager")  # some versions' default attention silently drops the cap
    return module.eval().requires_grad_(False)


def load_pretrained(
    name: str, device: torch.device, dtype: torch.dtype, quantization: str | None = None
) -> tuple[Any, Any]:
    """The model and its tokenizer. No code from the model's folder is run. On `meta`, no weights are read."""
    if is_adapter(Path(name)):
        raise InputError(f"{name} is an adapter. Load its base model, and give it to TrainingClient.start_from.")
    config = load_config(name)
    options = loading_options(name, config, quantization, device, dtype)
    with loading(name) as source, nullcontext() if _shows_download(source) else without_progress_bars():
        kind = auto_class(config)
        if device.type == "meta":
            with device:
                module, missing = kind.from_config(config, dtype=dtype, trust_remote_code=False), list[str]()
        else:
            module, missing = _read(kind, source, dtype, options)
            if missing and has_text_class(config) and not any(re.search("language_model|lm_head", x) for x in missing):
                del module  # its tower's weights were stripped, which leaves a whole text model
                module, missing = _read(AutoModelForCausalLM, source, dtype, options)
    if missing:
        raise InputError(f"{name} is not a whole causal language model: it has no weights for {min(missing)}")
    tokenizer = load_tokenizer(name)
    try:
        return ready_for_engine(module if options else module.to(device)), tokenizer
    except torch.OutOfMemoryError:
        size = f"{module.get_memory_footprint() / 1e9:.1f} GB in {dtype_name(dtype)}"
    raise InputError(  # outside the handler, whose traceback would keep the part that was moved on the device
        f"the weights of {name} take {size}, which is more than {device} has free. Choose a smaller model, or shard "
        "this one over several GPUs with cluster.fsdp."
    )
