"""What the loop works out for each step: its batch, its learning rate, its KL weight and a warm start's metrics."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar, cast

import numpy as np

from sapwood.algorithms.advantages import is_constant
from sapwood.config.sections import LoopConfig
from sapwood.config.warm_start import Phase
from sapwood.core.protocols import Collector
from sapwood.core.records import Group
from sapwood.runs.reports import StepMetrics

Snapshot = TypeVar("Snapshot")


async def collect_batch(
    config: LoopConfig, collector: Collector[Snapshot], policy: Snapshot | None, step: int
) -> list[Group]:
    """With `max_refills`, the dynamic sampling of Yu et al. 2025, "DAPO": groups with equal rewards are replaced.

    Every group that was sampled is returned, so that the logged reward isn't that of the kept ones alone.
    """
    groups: list[Group] = []
    wanted, is_surplus = config.batch_size, False
    for draw in range(config.max_refills + 1):
        for played in await collector.collect(policy, step, draw):
            group = tuple(replace(e, masked=config.mask_cut_off and e.cut_off) for e in played)
            rewards = np.array([episode.score.reward for episode in group if episode.is_trained], float)
            is_counted = group[0].role is None  # an extra role's group follows the main one, and isn't counted
            is_surplus = not wanted if is_counted else is_surplus
            if config.max_refills and (is_constant(rewards) or is_surplus):
                group = tuple(replace(episode, masked=True) for episode in group)
            else:
                wanted -= is_counted
            groups.append(group)
        if not wanted:
            break
    return groups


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


def of_warm_start(metrics: StepMetrics, groups: Sequence[Group], phase: Phase) -> StepMetrics:
    """A teacher's reward is logged apart, or it would pass for the model's on the curve."""
    imitated = sum(any(episode.advantages or ()) for group in groups for episode in group)
    apart = (
        {"reward": None, "reward_std": None, "teacher_reward": metrics["reward"]} if phase.source == "teacher" else {}
    )
    return cast(StepMetrics, {**metrics, "warm_start": 1, "imitated": imitated, **apart})
