"""`InlineEvaluator`: when to score the held-out tasks during a run."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from sapwood.config.sections import EvalConfig
from sapwood.core.records import Group, Metrics
from sapwood.runs.metrics import summarise
from sapwood.runs.run_folder import Run


class InlineEvaluator:
    """`extra_scores` gives more columns for a snapshot of the policy."""

    def __init__(
        self, config: EvalConfig, run: Run, extra_scores: Callable[[Any], Awaitable[Metrics]] | None = None
    ) -> None:
        self._every = config.every_steps
        self._run = run
        self._extra_scores = extra_scores

    def is_due(self, step: int, last: bool) -> bool:
        """Before the first step, at every multiple of `every_steps` and after the last, once each."""
        if not self._every or not (last or step % self._every == 0):
            return False
        return all(row["global_step"] != step for row in self._run.evaluations())

    async def record(self, step: int, groups: Sequence[Group], policy: object) -> None:
        further = await self._extra_scores(policy) if self._extra_scores else {}
        if groups or further:
            self._run.record_evaluation(step, summarise(step, groups, further, self._run.provenance().bounds), groups)
