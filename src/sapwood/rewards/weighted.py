"""A weighted sum of rewards, which logs each part."""

from collections.abc import Mapping, Sequence
from textwrap import indent
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from sapwood.config.choice import RewardChoice
from sapwood.core.score import Score, joined
from sapwood.rewards.calling import RewardCall, Skipped


class Part(RewardChoice):
    weight: float = 1.0
    label: str | None = None

    @property
    def metric(self) -> str:
        return f"reward_{self.label or self.name.rpartition(':')[2]}"


def _distinct(parts: Sequence[Part]) -> Sequence[Part]:
    metrics = [part.metric for part in parts]
    for metric in metrics:
        if metrics.count(metric) > 1:
            raise ValueError(f"two parts would both be logged as {metric}. Give each its own label.")
    return parts


def weighted(
    completion: str,
    row: Mapping[str, Any],
    *,
    parts: Annotated[Sequence[Part], Field(min_length=1), AfterValidator(_distinct)],
) -> Score:
    """In a run, the scorer gives each part its own workers and timeout, and calls `combine` itself."""
    checked = [Part.parse(part) if not isinstance(part, Part) else part for part in parts]
    return combine(checked, [RewardCall(x.form, [(completion, row)]).run(x.entry, x.options)[0] for x in checked])


def combine(parts: Sequence[Part], scores: Sequence[Score]) -> Score:
    """If any part has no reward, the sum has none. Only a group function's None leaves just that part out."""
    total, metrics = 0.0, dict[str, float]()
    for part, score in zip(parts, scores, strict=True):
        if score.reward is None and not isinstance(score, Skipped):
            return score
        metrics |= {f"{part.metric}_{name}" if name in metrics else name: x for name, x in score.metrics.items()}
        if score.reward is not None:
            total += part.weight * score.reward
            metrics[part.metric] = score.reward
    detail = joined(*(f"{x.metric}:\n{indent(y.detail, '  ')}" for x, y in zip(parts, scores, strict=True) if y.detail))
    if all(isinstance(score, Skipped) for score in scores):
        return Skipped(None, failure="unscored", detail=detail)
    return Score(total, metrics, detail=detail)


def parts_of(reward: RewardChoice) -> Sequence[Part]:
    return reward.options["parts"] if reward.entry is weighted else ()


def needs_answer(reward: RewardChoice) -> bool:
    return bool(reward.traits.answer) or any(map(needs_answer, parts_of(reward)))


def leaves_of(reward: RewardChoice) -> list[RewardChoice]:
    """The rewards that do the scoring: a sum's parts, or else the reward itself."""
    return [leaf for part in parts_of(reward) for leaf in leaves_of(part)] or [reward]
