"""Episodes as numbers: a step's metrics, and held-out means with their intervals and pass@k."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, pstdev
from typing import Self, cast, get_args

import numpy as np

from sapwood.algorithms.advantages import is_constant
from sapwood.core.records import Episode, Failure, Group, Metrics, Score
from sapwood.core.traits import Bounds
from sapwood.runs.classes import ChoiceMatcher, Confusion
from sapwood.runs.instructions import InstructionResult, results_by_instruction
from sapwood.runs.intervals import mean_interval
from sapwood.runs.outcomes import Outcome, outcomes_of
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


def summarise(
    step: int, groups: Sequence[Group], extra: Metrics | None = None, bounds: Bounds | None = None
) -> HeldOutScores:
    """Held-out scores. Tasks have equal weight."""
    rewards = group_rewards(groups)
    means = [fmean(values) for values in rewards]
    low, high = mean_interval(means, bounds)
    row: Metrics = {
        "global_step": step,
        "episodes": sum(map(len, rewards)),
        "reward_mean": fmean(means) if means else None,
        "reward_std": pstdev(reward for values in rewards for reward in values) if means else None,
        "reward_low": low,
        "reward_high": high,
    }
    row = with_env_metrics(row, groups) | _worst_instruction(groups) | _pass_at_k(groups)
    return cast(HeldOutScores, row | (extra or {}))


def _worst_instruction(groups: Sequence[Group]) -> Metrics:
    """One column, since one for each of 90 instructions would flood every table and chart."""
    results = results_by_instruction(outcomes_of(groups))
    return {"worst_task_success": results[0].success} if results and results[0].success is not None else {}


@dataclass(frozen=True)
class RewardsByTask:
    """What is kept of an evaluation for good, since the rollout log drops its oldest files."""

    rewards: dict[int, float]
    """The mean reward of each task that got any."""
    episodes: int
    """How many were run, including those that got no reward."""
    succeeded: dict[int, bool] | None = None
    """Whether any episode of each task was right. Empty if only the reward says how an episode went, and None in a
    run of a release that didn't record it."""
    confusion: Confusion | None = None
    instructions: tuple[InstructionResult, ...] = ()

    @classmethod
    def of(cls, groups: Sequence[Group]) -> Self:
        rewards = {group[0].task: fmean(values) for group in groups for values in group_rewards([group])}
        return cls(rewards, sum(map(len, groups))).with_outcomes(outcomes_of(groups))

    def with_outcomes(self, outcomes: Sequence[Outcome]) -> Self:
        """An episode is right if its `correct` or `success` metric says so, or else if it chose the answer."""
        matcher, succeeded = ChoiceMatcher.of(outcomes), dict[int, bool]()
        verdicts = []
        if any(x.score.metrics.keys() & {"correct", "success"} for x in outcomes):
            verdicts = [(x.task, _passed(x.score)) for x in outcomes]
        elif matcher:
            verdicts = [(x.task, matcher.is_right(x)) for x in outcomes if matcher.right(x.answer)]
        for task, is_right in verdicts:
            succeeded[task] = is_right or succeeded.get(task, False)
        confusion, instructions = Confusion.of(outcomes, matcher) if matcher else None, results_by_instruction(outcomes)
        return replace(self, succeeded=succeeded, confusion=confusion, instructions=tuple(instructions))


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
