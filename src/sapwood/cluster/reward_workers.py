"""The `reward` component: workers that run the reward function, and the scorer that calls them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from sapwood.cluster.runtime.handle import Handle, Member
from sapwood.cluster.runtime.worker import Worker
from sapwood.cluster.worker_config import WorkerConfig
from sapwood.config.choice import RewardChoice
from sapwood.config.sections import ScoringConfig
from sapwood.core.records import Score
from sapwood.rewards.scorer import Scorer


class RewardWorker(Worker):
    def __init__(self, sent: WorkerConfig) -> None:
        fields = sent.opened(self.code_root)
        self._scorer = Scorer(RewardChoice.parse(fields["reward"]), ScoringConfig.parse(fields["scoring"]))

    async def score(self, completion: str, row: Mapping[str, Any]) -> Score:
        return await self._scorer.score(completion, row)

    async def close(self) -> None:  # type: ignore[override]
        await self._scorer.close()


class RemoteScorer:
    """Gives each reply to the worker that has the fewest of this process's. `members` is changed from outside."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        self._busy: Counter[str] = Counter()

    async def score(self, completion: str, row: Mapping[str, Any]) -> Score:
        member = min(self._members, key=lambda member: self._busy[member.info.id])
        self._busy[member.info.id] += 1
        try:
            return (await Handle([member], "score", completion, row))[0]
        finally:
            self._busy[member.info.id] -= 1

    async def close(self) -> None:
        """The workers are their group's to close."""
