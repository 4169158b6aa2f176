"""A step's line of `metrics.jsonl`."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean, pstdev
from typing import cast, get_args

import numpy as np

from sapwood.algorithms.advantages import is_constant
from sapwood.core.records import Episode, Failure, Group, Metrics
from sapwood.runs.reports import StepMetrics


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
    """Adds the mean of each of the environment's metrics, as `env_NAME` where the name is taken. Tasks weigh alike."""
    means = {}
    for name in dict.fromkeys(name for group in groups for episode in group for name in episode.score.metrics):
        values = ([e.score.metrics[name] for e in group if name in e.score.metrics] for group in groups)
        means[f"env_{name}" if name in own else name] = fmean(fmean(task) for task in values if task)
    return own | means
