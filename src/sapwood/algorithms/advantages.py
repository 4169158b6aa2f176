"""Advantage estimators. Each maps a batch's groups to advantages: one per episode, or one per action."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from sapwood.core.errors import InputError
from sapwood.core.traits import Traits

Floats = NDArray[np.float64]
Fraction = Annotated[float, Field(ge=0, le=1)]

ROUNDING = 1e-9
"""Rewards this close, relative to their size, count as equal. Adam would blow the difference up to a full step."""


@dataclass(frozen=True)
class GroupRewards:
    """One group's episodes, after any KL and length penalty. An action is an unforced token or an action chunk."""

    totals: Floats
    """[episodes]"""
    per_action: Sequence[Floats]
    """For each episode, [actions]. A turn's reward is at its last action, and the episode's at the very last."""
    _values: Sequence[Floats] | None = None
    final_values: Floats | None = None
    """[episodes]: the critic's estimate after the last action, or 0 if it terminated. None means all zeros."""

    @property
    def values(self) -> Sequence[Floats]:
        """For each episode, [actions]: the critic's estimate before each action."""
        if self._values is None:
            raise InputError("an advantage that reads `values` needs the attribute `needs_values = True`")
        return self._values


Estimator = Callable[[Sequence[GroupRewards]], Sequence[Any]]


@Traits(compares_group=True)
def grpo(groups: Sequence[GroupRewards], *, scale_by_std: bool = False) -> list[Floats]:
    """Shao et al. 2024, "DeepSeekMath". Unscaled, it is the Dr. GRPO of Liu et al. 2025."""
    centred = [centre(group.totals) for group in groups]
    return [values / values.std(ddof=1) if scale_by_std and values.any() else values for values in centred]


@Traits(compares_group=True)
def rloo(groups: Sequence[GroupRewards]) -> list[Floats]:
    """Each reward minus the mean of the others: Ahmadian et al. 2024, "Back to Basics"."""
    return [centre(group.totals) * len(group.totals) / max(1, len(group.totals) - 1) for group in groups]


@Traits(compares_group=False)
def raw(groups: Sequence[GroupRewards], *, gamma: Fraction = 1.0) -> list[list[Floats]]:
    """The discounted return from each action, with no baseline: REINFORCE, Williams 1992."""
    return [[discounted(rewards, gamma) for rewards in group.per_action] for group in groups]


@Traits(compares_group=False)
def reinforce_plus_plus(groups: Sequence[GroupRewards], *, gamma: Fraction = 1.0) -> list[list[Floats]]:
    """Returns, standardised over all the actions of the batch: Hu 2025, "REINFORCE++"."""
    return standardise(raw(groups, gamma=gamma))


@Traits(compares_group=False)
def gae(groups: Sequence[GroupRewards], *, gamma: Fraction = 1.0, lam: Fraction = 0.95) -> list[list[Floats]]:
    """Generalised advantage estimation: Schulman et al. 2015."""

    def estimate(rewards: Floats, values: Floats, final: float) -> Floats:
        return discounted(rewards + gamma * np.append(values, final)[1:] - values, gamma * lam)

    finals = (repeat(0.0) if group.final_values is None else group.final_values for group in groups)
    return [list(map(estimate, g.per_action, g.values, ends)) for g, ends in zip(groups, finals, strict=True)]


gae.needs_values = True  # type: ignore[attr-defined]


@Traits(imitates=True)
def imitate(groups: Sequence[GroupRewards]) -> list[Floats]:
    """An advantage of 1 whatever the reward, which turns `cross_entropy` into supervised learning."""
    return [np.ones_like(group.totals) for group in groups]


@Traits(compares_group=False)
def best_of_group(groups: Sequence[GroupRewards], *, min_reward: float | None = None) -> list[Floats]:
    """Rejection sampling, as in Dong et al. 2023, "RAFT": each group's best episode stands for the whole group.

    It must earn `min_reward`, or by default more than 0 or than the batch's worst, so a failed group teaches nothing.
    """
    worst = min(0.0, *(group.totals.min() for group in groups))

    def chosen(totals: Floats) -> Floats:
        is_good = totals.max() > worst if min_reward is None else totals.max() >= min_reward
        return (np.arange(len(totals)) == totals.argmax()) * float(len(totals) * is_good)

    return [chosen(group.totals) for group in groups]


@Traits(compares_group=False, ignores_reward=True)
def teacher_only(groups: Sequence[GroupRewards]) -> list[Floats]:
    """Nothing from the reward, so that a token's advantage is only what the teacher adds."""
    return [np.zeros_like(group.totals) for group in groups]


def is_constant(rewards: Floats) -> bool:
    return not len(rewards) or bool(np.ptp(rewards) <= ROUNDING * np.abs(rewards).max())


def centre(rewards: Floats) -> Floats:
    return np.zeros_like(rewards) if is_constant(rewards) else rewards - rewards.mean()


def discounted(rewards: Floats, factor: float) -> Floats:
    returns = rewards.copy()
    for i in reversed(range(len(returns) - 1)):
        returns[i] += factor * returns[i + 1]
    return returns


def standardise(groups: Sequence[Sequence[Floats]]) -> list[list[Floats]]:
    """Standardises to mean 0 and standard deviation 1, over every action of every episode."""
    pooled = np.concatenate([values for group in groups for values in group])
    if is_constant(pooled):
        return [[np.zeros_like(values) for values in group] for group in groups]
    mean, std = pooled.mean(), pooled.std()
    return [[(values - mean) / std for values in group] for group in groups]
