"""Writes whole `transformers` models: with trained weights merged in, or from full weights alone."""

import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from sapwood.engine.model.adapted_parameters import merged
from sapwood.engine.model.model_writer import write_by_layer
from sapwood.engine.model.ollama_keys import add_ollama_keys
from sapwood.engine.model.pretrained import checkpoint_dtype, load_pretrained, load_tokenizer, without_progress_bars
from sapwood.engine.model.quantization import dequantize, is_four_bit, stored_quantization
from sapwood.engine.model.stored_model import NotSliceableError, StoredModel, empty_model, find_files, weight_files
from sapwood.engine.model.tensor_files import match_permissions
from sapwood.engine.model.weights import Weights

_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)
"""They are copied, since loading a processor can need torchvision."""
_SENTENCEPIECE_FILES = ("tokenizer.model", "added_tokens.json", "special_tokens_map.json")
"""`transformers` no longer saves them, and without them Ollama takes the tokenizer for a byte-level one."""


@torch.no_grad()
def write_merged(base_model: str, quantization: str | None, weights: Weights, folder: Path, keep_dtype: bool) -> None:
    """In fp32 unless `keep_dtype`, since rounding the sum to half precision can lose most of a small update.

    A 4-bit base is merged as its rounded values, which are what the adapter was trained on.
    """
    dtype = checkpoint_dtype(base_model) if keep_dtype else torch.float32
    stored = None
    with suppress(NotSliceableError):
        stored = None if weights.lora else StoredModel(base_model, dtype)
    if stored:
        _write_over(stored, weights, folder)
    module = stored.module if stored else _write_loaded(base_model, quantization, weights, folder, dtype)
    (tokenizer := load_tokenizer(base_model)).save_pretrained(folder)
    add_ollama_keys(folder, tokenizer)
    if getattr(module.config, "sub_configs", None):
        _copy_files(base_model, _PROCESSOR_FILES, folder)
    if _copy_files(base_model, _SENTENCEPIECE_FILES[:1], folder):
        _copy_files(base_model, _SENTENCEPIECE_FILES[1:], folder)


def _write_over(stored: StoredModel, weights: Weights, folder: Path) -> None:
    """Full weights, a layer at a time. What they lack, such as a buffer or a tower, is the base model's."""
    module = stored.module
    own = dict(module.named_parameters()) | {key: x for key, x in module.named_buffers() if key in stored.tensors}

    def read(name: str) -> Tensor:
        if name not in own:
            return stored.read_unused(name)
        is_wide = own[name].dtype.itemsize < 4 and stored.first_values(name).dtype == torch.float32
        values = (weights.tensors if name in weights.tensors else stored.tensors)[name]
        return values.to(torch.float32 if is_wide else own[name].dtype)

    write_by_layer(module, [*own, *(key for key in stored.unused if _is_skipped(module, key))], read, folder)


def _is_skipped(module: Any, key: str) -> bool:
    """Whether the class leaves this stored tensor out on purpose, as it does Qwen3.5's speculative decoding head."""
    return any(re.search(pattern, key) for pattern in module._keys_to_ignore_on_load_unexpected or ())  # noqa: SLF001


def _write_loaded(base_model: str, quantization: str | None, weights: Weights, folder: Path, dtype: torch.dtype) -> Any:
    module = load_pretrained(base_model, torch.device("cpu"), dtype, quantization)[0]
    is_plain = bool(quantization) or not stored_quantization(module.config)  # or its stored tensors are packed
    unpacked = dequantize(module) if is_four_bit(stored_quantization(module.config)) else []
    unloaded = _restore_from_files(module, base_model) if is_plain else {}
    if weights.lora is None:
        for name, parameter in module.named_parameters():
            parameter.copy_(weights.tensors.get(name, parameter))
    else:
        _merge_adapter(module, weights)
    for layer in unpacked:
        layer.to(dtype)
    try:
        with without_progress_bars():
            module.save_pretrained(folder, state_dict=module.state_dict() | unloaded)
    except SafetensorError as error:  # safetensors reports a full disk this way
        raise OSError(str(error)) from error
    match_permissions(folder)
    return module


def _restore_from_files(module: Any, name: str) -> dict[str, Tensor]:
    """Undoes what loading loses. Parameters that are stored in fp32 beside half-precision ones get that back.

    Returns the tensors that the class skips on purpose.
    """
    rounded = {key: x for key, x in module.named_parameters() if x.dtype != torch.float32}
    own, unloaded = module.state_dict(), {}
    for path in weight_files(name):
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (it is no dict)
                if key in rounded and file.get_slice(key).get_dtype() == "F32":
                    rounded[key].data = file.get_tensor(key)
                elif key not in own and _is_skipped(module, key):
                    unloaded[key] = file.get_tensor(key)
    return unloaded


def _merge_adapter(module: Any, weights: Weights) -> None:
    parameters = dict(weights.lora.parameters if weights.lora else ())
    for layer, (down, up, scale) in weights.adapters.items():
        path, _, attribute = parameters.get(layer, f"{layer}.weight").rpartition(".")
        owner, down, up = module.get_submodule(path), down.cpu(), up.cpu()
        weight = getattr(owner, attribute)
        if weight is module.get_input_embeddings().weight:
            # The adapter changed the head but not the embeddings, so they must be untied.
            module.config.tie_word_embeddings = module.config.get_text_config().tie_word_embeddings = False
        if layer in parameters:
            total = merged(owner, weight.float(), (down, up, scale))
        else:
            update = up @ down * scale
            total = weight.float() + (update if isinstance(owner, nn.Linear) else update.T)
        setattr(owner, attribute, nn.Parameter(total.to(weight.dtype)))


def _copy_files(name: str, files: Sequence[str], folder: Path) -> bool:
    """Copies those that the model has, and returns whether it has any."""
    for path in (found := find_files(name, files)):
        shutil.copyfile(path, folder / Path(path).name)
    return bool(found)


def write_full(base_model: str, weights: Weights, folder: Path) -> None:
    """Writes every parameter under its name in a checkpoint, and the model's config."""
    write_by_layer(_empty_model(base_model), weights.tensors, weights.tensors.__getitem__, folder)


@lru_cache(maxsize=1)
def _empty_model(name: str) -> Any:
    return empty_model(name, torch.float32)
