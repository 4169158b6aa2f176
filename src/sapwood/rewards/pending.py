"""`PendingScore`: what an episode returns when its reward has to wait for the rest of its group."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

from sapwood.core.errors import InputError, WorkerLostError
from sapwood.core.protocols import Scoring
from sapwood.core.score import Score, joined
from sapwood.rewards.rollout import Scored, TrainerState, rollout_of
from sapwood.system.exits import report_of
from sapwood.system.secrets import hide_secrets


@dataclass(frozen=True, kw_only=True)
class PendingScore(Score):
    reward: float | None = None
    scorer: Scoring = field(repr=False)
    episode: Scored = field(repr=False)

    @property
    def is_open(self) -> bool:
        """False once the episode has put in a reward or a failure of its own."""
        return self.reward is None and self.failure is None


async def settle(scores: Sequence[Score], state: TrainerState) -> list[Score]:
    """One group's scores, with the pending ones scored together. Members that have already failed are not shown."""
    settled, waiting = list(scores), dict[Scoring, dict[int, PendingScore]]()
    for place, score in enumerate(scores):
        if isinstance(score, PendingScore):
            waiting.setdefault(score.scorer, {})[place] = score
    for scorer, members in waiting.items():
        try:
            found = await scorer.score_group([_with_state(each.episode, state) for each in members.values()])
        except (InputError, WorkerLostError):
            raise
        except Exception as error:  # as from an inline reward, or a row that can't be sent to a worker
            found = [Score(None, failure="error", detail=hide_secrets(report_of(error)))] * len(members)
        for (place, pending), score in zip(members.items(), found, strict=True):
            metrics, detail = {**score.metrics, **pending.metrics}, joined(score.detail, pending.detail)
            settled[place] = Score.of(replace(score, metrics=metrics, detail=detail))  # what the episode added is kept
    return settled


def _with_state(episode: Scored, state: TrainerState) -> Scored:
    row: Any = copy(episode[1])
    row.rollout = replace(rollout_of(*episode), trainer_state=state)
    return episode[0], row
