"""A weighted sum of rewards, which logs each part."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from sapwood.config.choice import RewardChoice
from sapwood.core.records import Score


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
    return combine(checked, [Score.of(part.bind()(completion, row)) for part in checked])


def combine(parts: Sequence[Part], scores: Sequence[Score]) -> Score:
    """If any part has no reward, the sum has none: a missing part is never taken as 0."""
    total, metrics = 0.0, dict[str, float]()
    for part, score in zip(parts, scores, strict=True):
        if score.reward is None:
            return score
        total += part.weight * score.reward
        metrics |= {f"{part.metric}_{name}" if name in metrics else name: x for name, x in score.metrics.items()}
        metrics[part.metric] = score.reward
    return Score(total, metrics)


def parts_of(reward: RewardChoice) -> Sequence[Part]:
    return reward.options["parts"] if reward.entry is weighted else ()


def needs_answer(reward: RewardChoice) -> bool:
    return bool(reward.traits.answer) or any(map(needs_answer, parts_of(reward)))
