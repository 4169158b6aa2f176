"""`History`: what a run has logged, and the window of recent RL steps that the diagnosis judges."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from statistics import fmean
from typing import Any, cast

from sapwood.core.registry import ADVANTAGES
from sapwood.core.traits import Bounds, Traits
from sapwood.runs.held_out import inline_rewards
from sapwood.runs.metrics import RewardsByTask
from sapwood.runs.outcomes import logged_outcomes
from sapwood.runs.reports import HeldOutScores, SavedConfig, SavedLoop, StepMetrics, total_steps, warm_steps
from sapwood.runs.run_folder import Run

MIN_STEPS, MIN_GROUPS = 5, 32
"""A rule averages over at least this many recent steps and groups, so that one odd batch raises no alarm."""


@dataclass(frozen=True)
class History:
    config: SavedConfig
    lines: list[StepMetrics]
    evaluations: list[HeldOutScores]
    since: int = 0
    """The first step with the current tasks, sampling and scoring."""
    declared: Mapping[str, Any] = field(default_factory=dict)
    """The advantage's traits. A run of an early release has none recorded, so only a built-in's are known."""
    bounds: Bounds | None = None
    scored_at: Callable[[int], RewardsByTask] = lambda _: RewardsByTask({}, 0)
    """Reads the evaluation of a step."""

    @classmethod
    def of(cls, run: Run) -> "History":
        known, config, logged = run.provenance(), run.saved_config(), (run.metrics(), run.comparable_evaluations())
        scored_at = cache(partial(_scored_at, run, config["env"].get("choices")))
        return cls(config, *logged, known.latest.trained_from, known.advantage, known.bounds, scored_at)

    @property
    def loop(self) -> SavedLoop:
        return self.config["loop"]

    @property
    def is_control(self) -> bool:
        return "control" in self.config

    @property
    def advantage(self) -> Traits:
        return replace(ADVANTAGES.builtin_traits(self.loop["advantage"]["name"]), **self.declared)

    @property
    def warm_steps(self) -> int:
        return warm_steps(self.config)

    @property
    def total_steps(self) -> int:
        return total_steps(self.config)

    @property
    def distils(self) -> bool:
        """Whether a teacher gives RL a signal, whatever the rewards are."""
        return bool((self.config.get("teacher") or {}).get("kl_coef"))

    @property
    def imitation_lines(self) -> list[StepMetrics]:
        """The supervised steps, whose loss says how they are going."""
        return self.lines if self.advantage.imitates else self.lines[: self.warm_steps]

    @property
    def window(self) -> int:
        return min(self.loop["iterations"], max(MIN_STEPS, math.ceil(MIN_GROUPS / self.loop["batch_size"])))

    @property
    def _not_judged(self) -> int:
        """How many steps come before the first that is both RL and under the current conditions."""
        return max(self.since - 1, self.warm_steps)

    @property
    def is_long_enough(self) -> bool:
        return len(self.lines) - self._not_judged >= self.window

    @property
    def span(self) -> str:
        last = len(self.lines)
        first = max(self._not_judged, last - self.window) + 1
        return f"steps {first} to {last}" if first < last else f"step {last}"

    def values(self, name: str, end: int | None = None) -> list[float]:
        """A metric's values in the window that ends at step `end`. The latest window never reaches before `since`."""
        start = max(self._not_judged, len(self.lines) - self.window) if end is None else end - self.window
        found = (line.get(name) for line in self.lines[max(self.warm_steps, start) : end])
        return [cast(float, value) for value in found if value is not None]

    def values_near(self, name: str, step: int = 0) -> list[float]:
        """In the window that ends at `step`, or in RL's first window if that ends later."""
        return self.values(name, max(step, self.warm_steps + self.window))

    def mean(self, name: str) -> float:
        return fmean(self.values(name) or [0.0])


def _scored_at(run: Run, choices: object, step: int) -> RewardsByTask:
    """An earlier release kept no confusion matrix, but its rollout log may still have the replies."""
    scored = inline_rewards(run, step)
    if scored.succeeded is None and isinstance(choices, list):
        return with_logged_outcomes(scored, run, step, list(map(str, choices)))
    return scored


def with_logged_outcomes(scored: RewardsByTask, run: Run, step: int, choices: list[str] | None = None) -> RewardsByTask:
    return scored.with_outcomes(logged_outcomes(run.rollouts.read(step, "eval"), choices))
