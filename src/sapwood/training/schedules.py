"""What changes from step to step. Each is a function of the config and the log, so resuming needs no other state."""

import math

from sapwood.config.sections import LoopConfig
from sapwood.runs.reports import StepMetrics

KL_GAIN = 0.5
KL_MAX_ERROR = 0.2


def learning_rate(config: LoopConfig, step: int) -> float:
    """A linear warm-up, then a decay that would reach 0 one step after the last."""
    if step <= config.warmup_steps:
        return config.learning_rate * step / config.warmup_steps
    done = (step - 1 - config.warmup_steps) / (config.iterations - config.warmup_steps)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return config.learning_rate * factors[config.lr_schedule]


def kl_coefficient(config: LoopConfig, previous: StepMetrics | None) -> float:
    """With a target, the controller of Ziegler et al. 2019: it moves the last step's value by at most a tenth."""
    if config.kl_target is None or previous is None or not (beta := previous.get("beta_kl")):
        return config.beta_kl
    error = 0.0 if previous["kl"] is None else previous["kl"] / config.kl_target - 1
    return beta * (1 + KL_GAIN * max(-KL_MAX_ERROR, min(KL_MAX_ERROR, error)))
