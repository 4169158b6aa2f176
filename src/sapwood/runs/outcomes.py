"""`Outcome`: what a held-out episode was asked and how it did, whether it is in memory or in the rollout log."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.core.records import Group, Message, Score


@dataclass(frozen=True)
class Outcome:
    task: int
    score: Score
    answer: Any
    prompt: Sequence[Message]
    """The chat of the first call. Empty for a simulator."""
    reply: str
    """The text of the last call."""
    choices: tuple[str, ...] | None
    """What the last call was constrained to."""
    instruction: str | None
    """What a simulator asked for."""


def outcomes_of(groups: Sequence[Group]) -> list[Outcome]:
    """Of the episodes that got a reward, since the others say nothing about the model."""
    outcomes = []
    for episode in (e for group in groups for e in group if e.score.reward is not None and e.role is None):
        calls = episode.calls
        said = (calls[0].messages, calls[-1].sample.text, calls[-1].choices) if calls else ((), "", None)
        outcomes.append(Outcome(episode.task, episode.score, episode.answer, *said, episode.instruction))
    return outcomes


def logged_outcomes(records: Iterable[Mapping[str, Any]], choices: Sequence[str] | None) -> list[Outcome]:
    """The rollout log has no choices, so they are given. That of an early release has no answers either."""
    outcomes, constraint = [], tuple(choices) if choices else None
    for record in (x for x in records if x["reward"] is not None and not x["role"]):
        calls, score = record["calls"], Score(record["reward"], record["metrics"])
        prompt, reply, allowed = (calls[0]["messages"], calls[-1]["text"], constraint) if calls else ((), "", None)
        answer, instruction = record.get("answer"), record.get("instruction")
        outcomes.append(Outcome(record["task"], score, answer, prompt, reply, allowed, instruction))
    return outcomes
