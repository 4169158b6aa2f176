"""`Ensemble`: small networks that each predict what one decision leads to."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Generator, Tensor, nn

from sapwood.control.envs.spaces import Spaces
from sapwood.control.policies.features import MIN_VARIANCE, RunningMoments


class Transitions(NamedTuple):
    """Each tensor's first dimension is decisions."""

    inputs: Tensor
    """The state, the chunk's actions, and which of them could be taken."""
    outcomes: Tensor
    """The change of state, and then the reward. At a true end the change is not known, and 0."""
    ended: Tensor
    """1 at a true end."""


def inputs_of(states: Tensor, actions: Tensor, lengths: Tensor, spaces: Spaces) -> Tensor:
    """states [rows, numbers], actions [rows, chunk, at least the action size], lengths [rows]."""
    taken = (torch.arange(actions.shape[1], device=actions.device) < lengths[:, None]).to(states.dtype)
    actions = actions[..., : spaces.action_size].clamp(actions.new_tensor(spaces.low), actions.new_tensor(spaces.high))
    return torch.cat([states, (actions * taken[..., None]).flatten(1), taken[:, 1:]], dim=1)


class Ensemble(nn.Module):
    """The members are one batched product a layer. Their inputs and outputs are [members, rows, numbers]."""

    def __init__(self, spaces: Spaces, chunk: int, members: int, hidden: Sequence[int], generator: Generator) -> None:
        super().__init__()
        (state,) = spaces.observations["state"]
        widths = [state + chunk * (spaces.action_size + 1) - 1, *hidden, state + 2]
        self.members, self.inputs, self.outcomes = members, RunningMoments((widths[0],)), RunningMoments((state + 1,))
        shapes = list(pairwise(widths))
        self.weights = nn.ParameterList(torch.randn(members, i, o, generator=generator) / i**0.5 for i, o in shapes)
        self.biases = nn.ParameterList(torch.zeros(members, 1, width) for _, width in shapes)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Standardised outcomes, and the logit of a true end."""
        x = self.inputs.standardised(inputs)
        for number, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(bias, nn.functional.silu(x) if number else x, weight)
        return x[..., :-1], x[..., -1]

    def errors(self, data: Transitions) -> tuple[Tensor, Tensor]:
        """The mean squared error of the standardised outcomes, and the cross-entropy of the ending."""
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
