"""Writes whole `transformers` models: with trained weights merged in, or from full weights alone."""

import json
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from sapwood.engine.model.adapted_parameters import merged
from sapwood.engine.model.ollama_keys import add_ollama_keys
from sapwood.engine.model.pretrained import checkpoint_dtype, load_pretrained, without_progress_bars
from sapwood.engine.model.quantization import dequantize, is_four_bit, stored_quantization
from sapwood.engine.model.weights import Weights, match_permissions
from sapwood.system.hub import loading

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
    module, tokenizer = load_pretrained(base_model, torch.device("cpu"), dtype, quantization)
    is_plain = bool(quantization) or not stored_quantization(module.config)  # or its stored tensors are packed
    unpacked = dequantize(module) if is_four_bit(stored_quantization(module.config)) else []
    unloaded = _restore_from_files(module, base_model) if is_plain else {}
    if weights.lora is None:
        for name, parameter in module.named_parameters():
            parameter.copy_(weights.tensors[name])
    else:
        _merge_adapter(module, weights)
    for layer in unpacked:
        layer.to(dtype)
    with _saving(folder):
        module.save_pretrained(folder, state_dict=module.state_dict() | unloaded)
    tokenizer.save_pretrained(folder)
    add_ollama_keys(folder, tokenizer)
    if getattr(module.config, "sub_configs", None):
        _copy_files(base_model, _PROCESSOR_FILES, folder)
    if _copy_files(base_model, _SENTENCEPIECE_FILES[:1], folder):
        _copy_files(base_model, _SENTENCEPIECE_FILES[1:], folder)


def _restore_from_files(module: Any, name: str) -> dict[str, Tensor]:
    """Undoes what loading loses. Parameters that are stored in fp32 beside half-precision ones get that back.

    Returns the tensors that the class skips on purpose, such as Qwen3.5's head for speculative decoding.
    """
    rounded = {key: x for key, x in module.named_parameters() if x.dtype != torch.float32}
    skipped, own, unloaded = module._keys_to_ignore_on_load_unexpected or (), module.state_dict(), {}  # noqa: SLF001
    for path in weight_files(name):
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (it is no dict)
                if key in rounded and file.get_slice(key).get_dtype() == "F32":
                    rounded[key].data = file.get_tensor(key)
                elif key not in own and any(re.search(pattern, key) for pattern in skipped):
                    unloaded[key] = file.get_tensor(key)
    return unloaded


def weight_files(name: str) -> list[str]:
    """The paths of a model's safetensors files."""
    with loading(name) as source:
        find = partial(cached_file, source, _raise_exceptions_for_missing_entries=False)
        if whole := find(SAFE_WEIGHTS_NAME):
            return [whole]
        index = find(SAFE_WEIGHTS_INDEX_NAME)
        return [find(file) for file in {*json.loads(Path(index).read_bytes())["weight_map"].values()}] if index else []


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
    with loading(name, "the files of") as source:
        found = [cached_file(source, file, _raise_exceptions_for_missing_entries=False) for file in files]
    for path in filter(None, found):
        shutil.copyfile(path, folder / Path(path).name)
    return any(found)


def write_full(base_model: str, weights: Weights, folder: Path) -> None:
    """Writes every parameter under its name in a checkpoint. In memory, `transformers` fuses and renames some."""
    tensors = {name: x.detach().cpu() for name, x in weights.tensors.items()}
    with _saving(folder):
        _empty_model(base_model, next(iter(tensors.values())).dtype).save_pretrained(folder, state_dict=tensors)


@lru_cache(maxsize=1)
def _empty_model(name: str, dtype: torch.dtype) -> Any:
    return load_pretrained(name, torch.device("meta"), dtype)[0]


@contextmanager
def _saving(folder: Path) -> Iterator[None]:
    try:
        with without_progress_bars():
            yield
    except SafetensorError as error:  # safetensors reports a full disk this way
        raise OSError(str(error)) from error
    match_permissions(folder)
