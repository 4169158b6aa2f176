"""Episodes as numbers: a step's metrics, and held-out means with their intervals, pass@k and paired gains."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist, fmean, pstdev, stdev
from typing import cast, get_args

import numpy as np

from sapwood.algorithms.advantages import is_constant
from sapwood.core.records import Episode, Failure, Group, Metrics, Score
from sapwood.runs.reports import HeldOutScores, StepMetrics


def step_metrics(step: int, groups: Sequence[Group], update: Metrics, seconds: float) -> StepMetrics:
    staleness = max((episode.staleness for group in groups for episode in group), default=0)
    groups = [group for group in groups if group[0].role is None and group[0].is_reported]
    episodes = [episode for group in groups for episode in group]
    by_group = group_rewards(groups)
    rewards = [reward for values in by_group for reward in values]
    kls = [episode.kl for episode in episodes if episode.kl is not None]
    failures = [episode.score.failure for episode in episodes]
    metrics: Metrics = {
        "step": step,
        "reward": fmean(rewards) if rewards else None,
        "reward_std": pstdev(rewards) if rewards else None,
        "kl": fmean(kls) if kls else None,
        **update,
        **_reply_metrics(episodes),
        "episodes": len(rewards),
        **{f"episodes_{kind}": failures.count(kind) for kind in get_args(Failure)},
        "episodes_masked": sum(e.masked and e.score.reward is not None for e in episodes),
        "groups": len(by_group),
        "groups_constant": sum(len(values) > 1 and is_constant(np.array(values)) for values in by_group),
        "groups_single": sum(len(values) == 1 for values in by_group),
        "staleness": staleness,
        "step_seconds": seconds,
    }
    finite = {name: value if value is not None and math.isfinite(value) else None for name, value in metrics.items()}
    return cast(StepMetrics, with_env_metrics(finite, groups))


def _reply_metrics(episodes: Sequence[Episode]) -> Metrics:
    if not (spoken := [episode for episode in episodes if episode.calls]):
        return {}
    replies = Counter(tuple(call.sample.text.strip() for call in episode.calls) for episode in spoken)
    return {
        "reply_tokens": fmean(sum(len(call.sample.tokens) for call in episode.calls) for episode in spoken),
        "top_reply": max(replies.values()) / len(spoken),
    }


def group_rewards(groups: Sequence[Group]) -> list[list[float]]:
    """The rewards of each group that has any."""
    rewards = ([e.score.reward for e in group if e.score.reward is not None] for group in groups)
    return [values for values in rewards if values]


def with_env_metrics(own: Metrics, groups: Sequence[Group]) -> Metrics:
    """Adds the mean of each environment metric, as `env_NAME` if the name is taken. Tasks count equally."""
    means = {}
    for name in dict.fromkeys(name for group in groups for episode in group for name in episode.score.metrics):
        values = ([e.score.metrics[name] for e in group if name in e.score.metrics] for group in groups)
        means[f"env_{name}" if name in own else name] = fmean(fmean(task) for task in values if task)
    return own | means


_Z = NormalDist().inv_cdf(0.975)


def summarise(step: int, groups: Sequence[Group], extra: Metrics | None = None) -> HeldOutScores:
    """Held-out scores. Tasks have equal weight, and the interval treats tasks, not samples, as independent."""
    rewards = group_rewards(groups)
    means = [fmean(values) for values in rewards]
    low, high = _wilson(means) if means and set(means) <= {0.0, 1.0} else _normal(means)
    row: Metrics = {
        "global_step": step,
        "episodes": sum(map(len, rewards)),
        "reward_mean": fmean(means) if means else None,
        "reward_std": pstdev(reward for values in rewards for reward in values) if means else None,
        "reward_low": low,
        "reward_high": high,
    }
    return cast(HeldOutScores, with_env_metrics(row, groups) | _pass_at_k(groups) | (extra or {}))


def paired_gain(before: Sequence[Group], after: Sequence[Group]) -> Metrics:
    """The mean change in reward over the tasks that both scored. Pairing removes the spread between tasks."""
    pairs = (group_rewards(pair) for pair in zip(before, after, strict=True))
    return mean_gain([fmean(pair[1]) - fmean(pair[0]) for pair in pairs if len(pair) == 2])


def mean_gain(gains: Sequence[float]) -> Metrics:
    low, high = _normal(gains)
    return {"gain": fmean(gains) if gains else None, "gain_low": low, "gain_high": high}


def _pass_at_k(groups: Sequence[Group]) -> Metrics:
    """The unbiased estimate of Chen et al. 2021, for k of 1, 2, 4 and so on up to the number of samples."""
    samples = max(map(len, groups), default=0)
    passes = [[_passed(episode.score) for episode in group if episode.score.reward is not None] for group in groups]
    row: Metrics = {}
    for k in sorted({samples, *(2**n for n in range(samples.bit_length()))}) if samples > 1 else ():
        chances = [1 - math.comb(task.count(False), k) / math.comb(len(task), k) for task in passes if len(task) >= k]
        row[f"pass@{k}"] = fmean(chances) if chances else None
    return row


def _passed(score: Score) -> bool:
    return score.metrics.get("correct", score.metrics.get("success", score.reward or 0.0)) >= 1


def _wilson(values: Sequence[float]) -> tuple[float, float]:
    """The 95% Wilson interval for scores of 0 and 1. Unlike the normal interval, it is valid near 0 and 1."""
    n, mean = len(values), fmean(values)
    shrink = 1 + _Z**2 / n
    centre = (mean + _Z**2 / (2 * n)) / shrink
    half = _Z * math.sqrt(mean * (1 - mean) / n + _Z**2 / (4 * n**2)) / shrink
    return max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half))


def _normal(values: Sequence[float]) -> tuple[float, float] | tuple[None, None]:
    if len(values) < 2:
        return None, None
    half = _Z * stdev(values) / math.sqrt(len(values))
    return fmean(values) - half, fmean(values) + half
