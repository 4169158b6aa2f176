"""A hash of a model's base weights, which ties a checkpoint to the model that it was trained from."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sapwood.engine.model.quantization import is_packed
from sapwood.engine.model.text_class import TextClass

FIRST_VALUES = 64


def fingerprint(starts: Mapping[str, Tensor], text: TextClass) -> str:
    """Hashes the `first_values` of each parameter. It is the same in every dtype, and for a model's text class."""
    named = sorted((text.text_name(name), x) for name, x in starts.items() if text.has(name))
    return hashlib.sha256(torch.cat([x.bfloat16() for _, x in named]).float().cpu().numpy().tobytes()).hexdigest()


def first_values(parameter: Any) -> Tensor:
    """For 4-bit weights, each block's largest magnitude. Unlike their rounding, it is the same on every device."""
    return (parameter.quant_state.absmax if is_packed(parameter) else parameter).flatten()[:FIRST_VALUES]
