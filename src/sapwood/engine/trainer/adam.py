"""`AdamParams`: the optimizer's settings, which may change at every step."""

import math
from dataclasses import dataclass

from sapwood.core.errors import InputError


@dataclass(frozen=True, kw_only=True)
class AdamParams:
    """AdamW's settings for one step. A `grad_clip_norm` of 0 turns clipping off."""

    learning_rate: float = 1e-4
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-12
    weight_decay: float = 0.0
    grad_clip_norm: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 <= value < (1 if name.startswith("beta") else math.inf) or (name == "eps" and value == 0):
                raise InputError(f"{name} can't be {value}")
