"""`Decisions`: trajectories end to end, as the tensors that a policy is scored on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sapwood.control.policies.base_policy import BasePolicy, Evaluation
from sapwood.core.errors import InputError
from sapwood.core.records import Trajectory

if TYPE_CHECKING:
    from sapwood.control.envs.batched_env import Observations

PASS_ROWS = 1024
"""Bounds the memory of a pass that keeps no gradients."""


@dataclass(frozen=True)
class Decisions:
    observations: Observations
    actions: Tensor
    """[rows, chunk, action size]"""
    taken: Tensor
    """[rows, chunk]"""

    @classmethod
    def of(cls, trajectories: Sequence[Trajectory]) -> Decisions:
        names = trajectories[0].observations
        return cls(
            {name: torch.cat([trajectory.observations[name] for trajectory in trajectories]) for name in names},
            torch.cat([trajectory.actions for trajectory in trajectories]),
            torch.cat([trajectory.taken for trajectory in trajectories]),
        )

    def __getitem__(self, rows: Tensor | slice) -> Decisions:
        return Decisions({n: part[rows] for n, part in self.observations.items()}, self.actions[rows], self.taken[rows])

    def split(self, parts: int) -> Iterator[Decisions]:
        columns = (x.tensor_split(parts) for x in (self.actions, self.taken, *self.observations.values()))
        for actions, taken, *seen in zip(*columns, strict=True):
            yield Decisions(dict(zip(self.observations, seen, strict=True)), actions, taken)

    def score(self, policy: BasePolicy, imitating: torch.Generator | None = None) -> Evaluation:
        """Log-probs and entropies are [rows]: sums over the actions that were taken. The others did nothing."""
        if imitating is None:
            logprobs, entropy, values = policy.default_forward(self.observations, self.actions)
        else:
            logprobs, entropy, values = policy.imitate(self.observations, self.actions, imitating)
        if logprobs.shape != self.taken.shape or (values is not None and values.shape != logprobs.shape[:1]):
            raise InputError(
                f"{type(policy).__name__}.default_forward must give logprobs of shape {tuple(self.taken.shape)}, and "
                "one value for each row"
            )
        if self.taken.shape[1] == 1:  # a decision's first action is always taken
            return Evaluation(logprobs.reshape(-1), entropy.reshape(-1), values)
        return Evaluation((logprobs * self.taken).sum(1), (entropy * self.taken).sum(1), values)

    def in_passes(self, policy: BasePolicy) -> Iterator[Evaluation]:
        for first in range(0, len(self.actions), PASS_ROWS):
            with torch.no_grad():
                scores = self[first : first + PASS_ROWS].score(policy)
            yield scores
