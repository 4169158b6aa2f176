"""Fits a PEFT adapter from elsewhere into the adapter being trained, so that the two compute the same."""

import logging
import pickle
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from sapwood.config.peft_adapter import MERGE_ADVICE, PeftConfig, read_peft_config
from sapwood.core.errors import InputError
from sapwood.engine.model.adapted_parameters import layer_names
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.lora_targets import LoraTargets
from sapwood.engine.model.text_class import TextClass
from sapwood.engine.model.weights import PEFT_PREFIX, Lora, lora_names

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pair:
    """One layer's A [experts, rank, in] and B [out, rank, experts], and their scale."""

    down: Tensor
    up: Tensor
    scale: float


def read_pairs(folder: Path, model: Model) -> dict[str, Pair]:
    """By the model's own layer names."""
    config, tensors = read_peft_config(folder), _read_tensors(folder)
    # It may have been made on the text model alone, or when `transformers` kept that whole under `language_model`.
    layouts = (TextClass.under(x, model.module) for x in ("language_model.", "") if model.is_vision_language)
    text = next((layout for layout in layouts if layout.is_source_of(tensors)), TextClass({}))
    their_name, our_name = text.text_name, text.whole_name
    pairs = {}
    for layer, (key, target) in _their_layers(config, model, their_name).items():
        if all(name in tensors for name in lora_names(key)):
            down, up = (tensors.pop(name).float() for name in lora_names(key))
            count, inputs, outputs = model.lora_targets.shapes[layer]
            rank = down.numel() // (count * inputs)
            if not rank or (down.shape, up.shape) != ((count * rank, inputs), (outputs, rank * count)):
                raise InputError(
                    f"{folder} doesn't fit {model.name}: {key} has A {tuple(down.shape)} and B {tuple(up.shape)}, for "
                    f"{inputs} inputs and {outputs} outputs"
                )
            if not (down.isfinite().all() and up.isfinite().all()):
                raise InputError(f"{folder} has NaN or infinite values in {key}")
            pairs[layer] = Pair(
                down.view(count, rank, inputs), up.view(outputs, rank, count), config.scale(target, rank)
            )
    for name in tensors:
        if not _changes_nothing(name, tensors, model, our_name(name)):
            raise InputError(f"{folder} has {name}, which is not LoRA on a layer that trains here. {MERGE_ADVICE}")
    if not pairs:
        raise InputError(f"{folder} adapts no layer of the language model of {model.name}")
    _warn_of_differences(folder, config, model)
    return pairs


def fitted(pairs: Mapping[str, Pair], targets: LoraTargets, lora: Lora, seed: int, folder: Path) -> dict[str, Tensor]:
    """A new adapter's tensors, with the pairs written into them. Any further ranks and layers add nothing yet."""
    fresh = targets.new_tensors(lora, seed)
    for layer, pair in pairs.items():
        count, rank, inputs = pair.down.shape
        if layer not in lora.layers:
            raise InputError(f"{folder} adapts {layer}, so lora_{targets.part_of(layer)} must be true")
        if rank > lora.rank:
            raise InputError(f"{folder} has rank {rank} in {layer}, so lora_rank can't be {lora.rank}")
        down, up = (fresh[name] for name in lora_names(layer))
        down.view(count, -1, inputs)[:, :rank] = pair.down
        up.view(len(up), -1, count)[:, :rank] = pair.up * (pair.scale / (lora.alpha / lora.rank))
    return fresh


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    safe, pickled = folder / "adapter_model.safetensors", folder / "adapter_model.bin"
    if not (safe.is_file() or pickled.is_file()):
        raise InputError(f"{folder} has no {safe.name}")
    try:
        tensors = load_file(safe) if safe.is_file() else torch.load(pickled, map_location="cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"the weights in {folder} can't be read: {cause:.200}") from None
    return {name.removeprefix(PEFT_PREFIX): x for name, x in tensors.items()}


def _their_layers(config: PeftConfig, model: Model, rename: Callable[[str], str]) -> dict[str, tuple[str, str]]:
    """For each of our layers, its key in their file and the name of the module or parameter that it adapts."""
    found = {layer: (rename(layer), rename(layer)) for layer in model.lora_targets.shapes if layer in model.linears}
    for wrapper in model.lora_targets.wrappers:
        module, ours = rename(wrapper.name), {name: layer for layer, name in wrapper.layers.items()}
        suffixes = tuple(f".{target}" for target in config.target_parameters)
        targeted = [name for name in ours if f".{module}.{name}".endswith(suffixes)]
        found |= {ours[name]: (key, f"{module}.{name}") for key, name in layer_names(module, targeted).items()}
    return found


def _changes_nothing(name: str, rest: Mapping[str, Tensor], model: Model, own_name: str) -> bool:
    """True of an untrained pair, as on a tower, and of the copy of a base weight that PEFT saves with a head's pair."""
    if found := re.fullmatch(r"(.*)\.lora_[AB]\.weight", name):
        up = rest.get(lora_names(found[1])[1])
        return own_name.rsplit(".", 2)[0] in model.linears and up is not None and not up.any()
    base = dict(model.module.named_parameters(remove_duplicate=False)).get(own_name.replace(".base_layer", ""))
    return type(base) is torch.nn.Parameter and torch.equal(base.cpu().bfloat16(), rest[name].bfloat16())


def _warn_of_differences(folder: Path, config: PeftConfig, model: Model) -> None:
    """An adapter holds no fingerprint of its base model, so only the names can be compared."""
    base, extra = config.base_model_name_or_path, config.model_extra or {}
    if base and Path(base).name != Path(model.name).name:
        log.warning("%s was made for %s, and is used on %s.", folder, base, model.name)
    if extra.get("revision") not in (None, "main"):
        log.warning("%s was made for revision %s of its base model, which may differ.", folder, extra["revision"])
    if extra.get("lora_dropout"):
        log.warning("%s has lora_dropout %s. Training goes on without dropout.", folder, extra["lora_dropout"])
    template = folder / "chat_template.jinja"
    if template.is_file() and template.read_text("utf-8", "replace") != model.tokenizer.chat_template:
        log.warning("%s has a chat template of its own. That of %s is used.", folder, model.name)
