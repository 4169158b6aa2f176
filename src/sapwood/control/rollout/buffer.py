"""`Tape`: every row's decisions in one batch, kept by tick and cut into trajectories only at the end."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sapwood.control.envs.batched_env import Steps
from sapwood.control.policies.base_policy import Prediction
from sapwood.core.records import Trajectory

if TYPE_CHECKING:
    from sapwood.control.envs.batched_env import Observations


class Tape:
    def __init__(self) -> None:
        self._ticks: list[dict[str, Tensor]] = []

    def add(self, observations: Observations, prediction: Prediction, steps: Steps) -> None:
        self._ticks.append({**observations, **prediction._asdict(), "steps": steps.steps})

    @cached_property
    def _columns(self) -> dict[str, Tensor]:
        """Each is [rows, ticks, ...]."""
        return {name: torch.stack([tick.pop(name) for tick in self._ticks], dim=1) for name in list(self._ticks[0])}

    def cut(self, row: int, first_tick: int, rewards: list[float], final: Observations | None) -> Trajectory:
        parts = {name: column[row, first_tick : first_tick + len(rewards)] for name, column in self._columns.items()}
        actions, logprobs, steps = parts.pop("actions"), parts.pop("logprobs"), parts.pop("steps")
        taken = torch.arange(actions.shape[1], device=actions.device) < steps.to(actions.device)[:, None]
        return Trajectory(parts, actions, taken, logprobs.where(taken, 0).sum(1), tuple(rewards), final)
