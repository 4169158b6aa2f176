"""95% intervals for a mean held-out reward, and for the paired gain between two evaluations."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev

from sapwood.core.traits import Bounds

Interval = tuple[float, float] | tuple[None, None]
TaskRewards = Mapping[int, float]
"""Each task's mean reward in one evaluation."""
_MIN_SHARERS = 5
"""With fewer tasks at the same extreme, a tie of whole numbers would too often pass for a ceiling."""
_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Gain:
    mean: float
    low: float | None
    high: float | None
    tasks: int


def mean_interval(means: Sequence[float], bounds: Bounds | None) -> Interval:
    """Tasks, not samples, are taken as independent. The interval never passes what a reward can be."""
    if means and set(means) <= {0.0, 1.0}:
        (low, high), (lowest, highest) = _wilson(means), _reachable(means, bounds)
        return max(low, lowest), min(high, highest)
    return _normal(means, _reachable(means, bounds))


def paired_gain(before: TaskRewards, after: TaskRewards, bounds: Bounds | None = None) -> Gain | None:
    """The mean change in reward over the tasks that both scored. Pairing removes the spread between tasks."""
    if not (gains := [after[task] - before[task] for task in before if task in after]):
        return None
    lowest, highest = _reachable([*before.values(), *after.values()], bounds)
    low, high = _normal(gains, (lowest - highest, highest - lowest))
    return Gain(fmean(gains), low, high, len(gains))


def _reachable(values: Sequence[float], declared: Bounds | None) -> Bounds:
    """The declared bounds. Without them, 0 and 1 if every value is between, or an extreme that many tasks share.

    A shared extreme is a ceiling or a floor, like the 500 of CartPole.
    """
    lowest, highest = min(values, default=0.0), max(values, default=0.0)
    for low, high in filter(None, (declared, (0.0, 1.0))):
        if low <= lowest and highest <= high:
            return low, high
    has_floor, has_ceiling = (values.count(end) >= _MIN_SHARERS for end in (lowest, highest))
    return lowest if has_floor else -math.inf, highest if has_ceiling else math.inf


def _wilson(values: Sequence[float]) -> tuple[float, float]:
    """The Wilson interval for scores of 0 and 1. Unlike the normal interval, it is valid near 0 and 1."""
    n, mean = len(values), fmean(values)
    shrink = 1 + _Z**2 / n
    centre = (mean + _Z**2 / (2 * n)) / shrink
    half = _Z * math.sqrt(mean * (1 - mean) / n + _Z**2 / (4 * n**2)) / shrink
    return max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half))


def _normal(values: Sequence[float], bounds: Bounds) -> Interval:
    if len(values) < 2:
        return None, None
    mean, half = fmean(values), _Z * stdev(values) / math.sqrt(len(values))
    return min(mean, max(bounds[0], mean - half)), max(mean, min(bounds[1], mean + half))
