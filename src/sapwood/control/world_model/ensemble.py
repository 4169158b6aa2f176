"""An ensemble of small networks that predict next state, reward and termination, and an environment built on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from random import Random
from typing import NamedTuple

import torch
from torch import Generator, Tensor, nn

from sapwood.control.envs.batched_env import BatchedEnv, Observations, Steps
from sapwood.control.envs.spaces import Spaces
from sapwood.control.policies.features import MIN_VARIANCE, RunningMoments


class Transitions(NamedTuple):
    """Each tensor's first dimension is decisions."""

    inputs: Tensor
    """The state, the chunk's actions, and a mask of the actions within the chunk's length."""
    outcomes: Tensor
    """The change of state, and then the reward. On termination the change is unknown, and stored as 0."""
    ended: Tensor
    """1 where the episode terminated."""


def inputs_of(states: Tensor, actions: Tensor, lengths: Tensor, spaces: Spaces) -> Tensor:
    """states [rows, numbers], actions [rows, chunk, at least the action size], lengths [rows]."""
    taken = (torch.arange(actions.shape[1], device=actions.device) < lengths[:, None]).to(states.dtype)
    actions = actions[..., : spaces.action_size].clamp(actions.new_tensor(spaces.low), actions.new_tensor(spaces.high))
    return torch.cat([states, (actions * taken[..., None]).flatten(1), taken[:, 1:]], dim=1)


class Ensemble(nn.Module):
    """All members run as one batched matmul per layer. Inputs and outputs are [members, rows, numbers]."""

    def __init__(self, spaces: Spaces, chunk: int, members: int, hidden: Sequence[int], generator: Generator) -> None:
        super().__init__()
        (state,) = spaces.observations["state"]
        widths = [state + chunk * (spaces.action_size + 1) - 1, *hidden, state + 2]
        self.members, self.inputs, self.outcomes = members, RunningMoments((widths[0],)), RunningMoments((state + 1,))
        shapes = list(pairwise(widths))
        self.weights = nn.ParameterList(torch.randn(members, i, o, generator=generator) / i**0.5 for i, o in shapes)
        self.biases = nn.ParameterList(torch.zeros(members, 1, width) for _, width in shapes)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Standardised outcomes, and the termination logit."""
        x = self.inputs.standardised(inputs)
        for number, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(bias, nn.functional.silu(x) if number else x, weight)
        return x[..., :-1], x[..., -1]

    def errors(self, data: Transitions) -> tuple[Tensor, Tensor]:
        """The mean squared error of the standardised outcomes, and the cross-entropy of termination."""
        outcomes, logits = self(data.inputs)
        squares = (outcomes - self.outcomes.standardised(data.outcomes)) ** 2
        known = torch.cat([squares[..., :-1] * (1 - data.ended[..., None]), squares[..., -1:]], dim=-1)
        return known.mean(), nn.functional.binary_cross_entropy_with_logits(logits, data.ended)

    @torch.no_grad()
    def predict(self, inputs: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
        """inputs [rows, numbers], and each row's member. Returns the outcomes, and where an episode ends."""
        outcomes, logits = self(inputs.expand(self.members, -1, -1))
        own = members, torch.arange(len(inputs), device=inputs.device)
        return self.outcomes.mean + outcomes[own] * (self.outcomes.variance + MIN_VARIANCE).sqrt(), logits[own] > 0


MARGIN = 0.1
"""How far a state or a reward may stray from its range in the real data, as a fraction of that range."""


@dataclass(frozen=True)
class LearntDynamics:
    """Everything that a collector needs to roll out episodes in the world model."""

    ensemble: Ensemble
    spaces: Spaces
    seen: Tensor
    """[decisions, numbers + 1]: each real state, followed by the reward of the decision made in it."""
    episode_steps: int


class ImaginedEnv(BatchedEnv):
    """The world model as an environment. A seed picks a real start state, and the member that runs the episode."""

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
