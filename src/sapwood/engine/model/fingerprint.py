"""A hash of a model's base weights, which ties a checkpoint to the model that it was trained from."""

import hashlib
from typing import Any

import torch
from torch import Tensor, nn

from sapwood.engine.model.quantization import is_packed
from sapwood.engine.model.text_class import TextClass


def fingerprint(module: nn.Module, text: TextClass) -> str:
    """Hashes the first values of each parameter. It is the same in every dtype, and for a model's text class."""
    named = sorted((text.text_name(name), x) for name, x in module.named_parameters() if text.has(name))
    starts = torch.cat([_values(x).flatten()[:64].bfloat16() for _, x in named])
    return hashlib.sha256(starts.float().cpu().numpy().tobytes()).hexdigest()


def _values(parameter: Any) -> Tensor:
    """For 4-bit weights, each block's largest magnitude. Unlike their rounding, it is the same on every device."""
    return parameter.quant_state.absmax if is_packed(parameter) else parameter
