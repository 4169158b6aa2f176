"""Folds trained weights into a plain `transformers` model."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import nn

from sapwood.engine.model.pretrained import is_vision_language, load_pretrained, load_processor
from sapwood.engine.model.weights import Weights, lora_names, match_permissions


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
                # The adapter changed the head and not the embeddings, so they can no longer be one tensor.
                module.config.tie_word_embeddings = module.config.get_text_config().tie_word_embeddings = False
            is_transposed = not isinstance(layer, nn.Linear)
            layer.weight = nn.Parameter(layer.weight + (update.T if is_transposed else update))
    try:
        module.save_pretrained(folder)
    except SafetensorError as error:  # how it reports a full disk
        raise OSError(str(error)) from error
    (load_processor(base_model) if is_vision_language(module.config) else tokenizer).save_pretrained(folder)
    match_permissions(folder)
