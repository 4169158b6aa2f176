"""`Attempt`: the tally of one episode while it is played, and the `Episode` that it becomes."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import torch

from sapwood.control.rollout.buffer import Tape
from sapwood.control.rollout.gif_recorder import Film
from sapwood.core.records import Episode, Score, Unfinished

if TYPE_CHECKING:
    from sapwood.control.envs.batched_env import Observations


@dataclass
class Attempt:
    task: int
    row: int
    seed: int
    first_tick: int
    film: Film | None = None
    earlier: Unfinished | None = None
    """The part of the episode that earlier batches played."""
    reward: float = 0.0
    steps: int = 0
    success: bool = False
    success_now: bool = False
    rewards: list[float] = field(default_factory=list)
    """One for each decision of this batch."""
    is_over: bool = False
    final: Observations | None = None
    """The observation after its last decision, unless that was a true end."""

    @classmethod
    def continuing(cls, earlier: Unfinished) -> Attempt:
        row = earlier.row
        return cls(row, row, earlier.seed, 0, None, earlier, earlier.reward, earlier.steps, earlier.success)

    def episode(self, tape: Tape | None, tells_success: bool) -> Episode:
        metrics = {"success": self.success, "success_at_end": self.success_now} if tells_success else {}
        reward = self.reward if self.is_over else sum(self.rewards)  # so a NaN costs only its part, and the last
        score = Score.of({"reward": reward, "length": self.steps, **metrics})
        trajectory = tape.cut(self.row, self.first_tick, self.rewards, self.final) if tape else None
        if trajectory and not self.is_over:
            actions = torch.cat([self.earlier.actions, trajectory.actions]) if self.earlier else trajectory.actions
            rest = Unfinished(self.row, self.seed, actions.clone(), self.reward, self.steps, self.success)
            trajectory = replace(trajectory, unfinished=rest)
        gif = self.film.gif() if self.film else None
        return Episode(self.task, score, is_reported=self.is_over, trajectory=trajectory, gif=gif)
