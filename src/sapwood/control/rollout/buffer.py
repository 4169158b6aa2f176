"""What a rollout records: each episode's decisions, running totals and GIF frames."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from sapwood.control.envs.batched_env import Observations, Steps
from sapwood.control.policies.base_policy import Prediction
from sapwood.core.records import Episode, Score, Trajectory, UnfinishedEpisode


class RolloutBuffer:
    def __init__(self) -> None:
        self._ticks: list[dict[str, Tensor]] = []

    def add(self, observations: Observations, prediction: Prediction, steps: Steps) -> None:
        self._ticks.append({**observations, **prediction._asdict(), "steps": steps.steps.to(torch.long, copy=True)})

    @cached_property
    def _columns(self) -> dict[str, Tensor]:
        """Each is [rows, ticks, ...]."""
        device, names = self._ticks[0]["actions"].device, list(self._ticks[0])
        return {name: torch.stack([tick.pop(name) for tick in self._ticks], dim=1).to(device) for name in names}

    def trajectory(self, row: int, first_tick: int, rewards: list[float], final: Observations | None) -> Trajectory:
        parts = {name: column[row, first_tick : first_tick + len(rewards)] for name, column in self._columns.items()}
        actions, logprobs, steps = parts.pop("actions"), parts.pop("logprobs"), parts.pop("steps")
        taken = torch.arange(actions.shape[1], device=actions.device) < steps[:, None]
        return Trajectory(parts, actions, taken, logprobs.where(taken, 0).sum(1), tuple(rewards), final)


def steps_taken(trajectories: Sequence[Trajectory]) -> list[int]:
    """Each one's number of environment steps, in one read from a GPU."""
    return torch.stack([trajectory.taken.sum() for trajectory in trajectories]).tolist() if trajectories else []


FRAME_SIZE = 256
MAX_FRAMES = 100


class GifRecorder:
    """Collects an episode's frames. When full, it drops every other frame and halves its capture rate."""

    def __init__(self) -> None:
        self._frames: list[Image.Image] = []
        self._every = 1

    def wants(self, decision: int) -> bool:
        return decision % self._every == 0

    def add(self, frame: NDArray[np.uint8]) -> None:
        self._frames.append(Image.fromarray(frame))
        if len(self._frames) > MAX_FRAMES:
            self._frames, self._every = self._frames[::2], self._every * 2

    def gif(self) -> bytes:
        file = io.BytesIO()
        self._frames[0].save(file, "GIF", save_all=True, append_images=self._frames[1:], duration=60, loop=0)
        return file.getvalue()


@dataclass
class EpisodeState:
    task: int
    row: int
    seed: int
    first_tick: int
    recorder: GifRecorder | None = None
    earlier: UnfinishedEpisode | None = None
    """The part of the episode that was collected in earlier batches."""
    reward: float = 0.0
    steps: int = 0
    success: bool = False
    success_now: bool = False
    rewards: list[float] = field(default_factory=list)
    """One for each decision of this batch."""
    is_over: bool = False
    final: Observations | None = None
    """The observation after its last decision, or None if the episode terminated."""

    @classmethod
    def continuing(cls, earlier: UnfinishedEpisode) -> EpisodeState:
        row = earlier.row
        return cls(row, row, earlier.seed, 0, None, earlier, earlier.reward, earlier.steps, earlier.success)

    def episode(self, buffer: RolloutBuffer | None, reports_success: bool) -> Episode:
        metrics = {"success": self.success, "success_at_end": self.success_now} if reports_success else {}
        reward = self.reward if self.is_over else sum(self.rewards)  # a NaN spoils only its segment and the last
        score = Score.of({"reward": reward, "length": self.steps, **metrics})
        trajectory = buffer.trajectory(self.row, self.first_tick, self.rewards, self.final) if buffer else None
        if trajectory and not self.is_over:
            actions = torch.cat([self.earlier.actions, trajectory.actions]) if self.earlier else trajectory.actions
            rest = UnfinishedEpisode(self.row, self.seed, actions.clone(), self.reward, self.steps, self.success)
            trajectory = replace(trajectory, unfinished=rest)
        gif = self.recorder.gif() if self.recorder else None
        return Episode(self.task, score, is_reported=self.is_over, trajectory=trajectory, gif=gif)
