"""The critic: a linear head on the last hidden state."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

_WEIGHT, _BIAS = "value_head.weight", "value_head.bias"
_GAIN = 10.0
"""Output gain. Adam moves a weight by about the learning rate a step, so this lets a value reach 1 in tens of steps."""


def new_value_head(hidden_size: int, device: torch.device) -> dict[str, Tensor]:
    """A linear critic on the last hidden state. It starts at 0, so at first it sends no gradient into the policy."""
    shapes = {_WEIGHT: hidden_size, _BIAS: 1}
    return {name: torch.zeros(size, device=device, requires_grad=True) for name, size in shapes.items()}


def values_of(head: Mapping[str, Tensor], hidden: Tensor) -> Tensor:
    """hidden [rows, hidden] to [rows]. The states are normalised, since their size varies a lot between models."""
    width = hidden.shape[-1]
    return _GAIN * (rms_norm(hidden.float(), (width,)) @ head[_WEIGHT] / math.sqrt(width) + head[_BIAS])
