"""`ImaginedEnv`: a world model behind the interface of any other simulator."""

from collections.abc import Mapping
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor

from sapwood.control.envs.batched_env import BatchedEnv, Observations, Steps
from sapwood.control.envs.spaces import Spaces
from sapwood.control.world_model.ensemble import Ensemble, inputs_of

MARGIN = 0.1
"""How far a state or a reward may stray from the range that was really seen, as a share of that range."""


@dataclass(frozen=True)
class LearntDynamics:
    """All that it takes to imagine episodes."""

    ensemble: Ensemble
    spaces: Spaces
    seen: Tensor
    """[decisions, numbers + 1]: each real state, and then the reward of what was done there."""
    episode_steps: int


class ImaginedEnv(BatchedEnv):
    """A seed picks a real state to start from, and the one member that plays out the episode."""

    def __init__(self, dynamics: LearntDynamics) -> None:
        self._dynamics, self.spaces = dynamics, dynamics.spaces
        low, high = dynamics.seen.aminmax(dim=0)
        self._low, self._high = low - MARGIN * (high - low), high + MARGIN * (high - low)

    def open(self, count: int, renders: bool) -> None:
        self.count = count
        self._states = self._dynamics.seen.new_zeros(count, *self.spaces.observations["state"])
        self._members = self._states.new_zeros(count, dtype=torch.long)

    def reset(self, seeds: Mapping[int, int]) -> Observations:
        for row, seed in seeds.items():
            random = Random(seed)
            self._states[row] = self._dynamics.seen[random.randrange(len(self._dynamics.seen)), :-1]
            self._members[row] = random.randrange(self._dynamics.ensemble.members)
        return {"state": self._states}

    def step(self, actions: Tensor, lengths: list[int]) -> Steps:
        steps = torch.tensor(lengths, device=actions.device)
        inputs = inputs_of(self._states, actions, steps, self.spaces)
        outcomes, ended = self._dynamics.ensemble.predict(inputs, self._members)
        outcomes[:, :-1] += self._states
        outcomes.clamp_(self._low, self._high)
        self._states = outcomes[:, :-1].where(steps[:, None] > 0, self._states)
        return Steps({"state": self._states}, outcomes[:, -1], steps, ended, torch.zeros_like(ended))
