"""Warns of failed episodes, skipped steps and diagnosis findings, and stops a run in which nothing works."""

import logging
from collections.abc import Sequence
from itertools import takewhile

from sapwood.core.errors import GradientError, PromptTooLongError, SapwoodError
from sapwood.core.records import Group
from sapwood.runs.diagnosis import History, diagnose
from sapwood.runs.reports import HeldOutScores, StepMetrics
from sapwood.system.secrets import hide_secrets

log = logging.getLogger(__name__)

PATIENCE = 5
"""How many steps in a row may get no reward at all. A small batch may just have drawn a bad row."""


class Health:
    """Each kind of trouble is logged once. The metrics count it at every step.

    Earlier steps are read from the run folder, so a resumed run stops only where an uninterrupted one would.
    """

    def __init__(self, lines: Sequence[StepMetrics] = (), evaluations: Sequence[HeldOutScores] = ()) -> None:
        self._reported: set[str] = set()
        self._has_worked = any(x["episodes"] for x in lines) or any(x["episodes"] for x in evaluations)
        empty = takewhile(lambda line: not line["episodes"] and not line["updates"], reversed(lines))
        self._empty_steps = len(list(empty))

    def check(self, groups: list[Group], step: int, *, training: bool) -> list[Group]:
        scores = [episode.score for group in groups for episode in group]
        works = any(score.reward is not None for score in scores)
        self._has_worked |= works
        if training:
            self._empty_steps = 0 if works else self._empty_steps + 1
        is_broken = not self._has_worked and scores and all(s.failure in ("error", "too_long") for s in scores)
        if is_broken or (training and self._empty_steps >= PATIENCE):
            what = f"every episode at step {step} failed" if is_broken else f"{PATIENCE} steps in a row got no reward"
            error = PromptTooLongError if scores[0].failure == "too_long" else SapwoodError
            raise error(f"{what}. The first of this batch:\n{hide_secrets(scores[0].detail)}")
        for kind, score in {score.failure: score for score in reversed(scores) if score.failure}.items():
            count = sum(other.failure == kind for other in scores)
            detail = hide_secrets(score.detail).strip()
            fate = "get the floor reward" if kind == "floored" else "are left out"
            self._report(kind, f"step {step}: {count} of {len(scores)} episodes {fate} (episodes_{kind}): {detail}")
        return groups

    def review(self, history: History) -> None:
        for finding in diagnose(history):
            self._report(finding.rule, str(finding))

    def check_signal(self, metrics: StepMetrics) -> None:
        if metrics["updates"]:
            return
        has_rewards = metrics["episodes"] or metrics.get("imagined_steps")
        cause = "no group had rewards that differ" if has_rewards else "no episode had a reward"
        if has_rewards and metrics.get("warm_start"):
            cause = "no sample was good enough to imitate (see warm_start.min_reward)"
        if metrics["episodes_masked"] == metrics["episodes"] != 0:
            cause = "every episode was masked, as cut off or as one of a constant group"
        self._report(cause, f"step {metrics['step']} has no learning signal and is skipped: {cause}.")

    def check_gradient(self, metrics: StepMetrics) -> None:
        if metrics["grad_norm"] is None:
            raise GradientError(
                f"a gradient of step {metrics['step']} was NaN or infinite, and was not applied. Look for very large "
                "rewards or a loss that can divide by 0, or lower loop.learning_rate."
            )

    def _report(self, kind: str, message: str) -> None:
        if kind not in self._reported:
            self._reported.add(kind)
            log.warning("%s", message)
