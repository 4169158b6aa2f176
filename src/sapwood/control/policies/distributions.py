"""Turns a network's outputs [rows, chunk, size] into actions. It avoids the overhead of torch.distributions."""

import math

import torch
from torch import Generator, Tensor, nn

from sapwood.control.envs.spaces import Spaces
from sapwood.control.policies.base_policy import Prediction

HALF_LOG_TAU = math.log(math.tau) / 2


class ActionScaler(nn.Module):
    """Scales bounded actions to [-1, 1] and back, so that no policy depends on a robot's units."""

    centre: Tensor
    radius: Tensor

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        low, high = torch.tensor(spaces.low), torch.tensor(spaces.high)
        is_bounded = (high > low) & (high - low < 1e9)  # some environments write an open bound as the largest float
        self.register_buffer("centre", ((high + low) / 2).where(is_bounded, 0), persistent=False)
        self.register_buffer("radius", ((high - low) / 2).where(is_bounded, 1), persistent=False)

    def of(self, actions: Tensor) -> Tensor:
        return (actions - self.centre).div_(self.radius)

    def actions(self, units: Tensor) -> Tensor:
        return self.centre.addcmul(self.radius, units)


class Gaussian(ActionScaler):
    """A diagonal Gaussian. The network's outputs and `std` are in scaled units, where the bounds are -1 and 1."""

    log_peak: Tensor

    def __init__(self, spaces: Spaces, std: float, learn_std: bool) -> None:
        super().__init__(spaces)
        self.size = spaces.action_size
        self.learnt_log_std = nn.Parameter(torch.zeros(self.size), requires_grad=learn_std)
        self.register_buffer("log_peak", torch.tensor(-self.size * HALF_LOG_TAU), persistent=False)
        self._std = std

    def sample(self, outputs: Tensor, temperature: float, generator: Generator | None) -> Prediction:
        log_std = self._log_std()
        if temperature:
            noise = torch.empty_like(outputs).normal_(std=temperature, generator=generator)
        else:
            noise = torch.zeros_like(outputs)
        actions = self.actions(outputs.addcmul(noise, log_std.exp()))
        return Prediction(actions, self._density(noise, log_std.sum()))

    def score(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Log-probs and entropies, each [rows, chunk]."""
        log_std = self._log_std()
        errors, log_volume = (outputs - self.of(actions)) / log_std.exp(), log_std.sum()
        logprobs = self._density(errors, log_volume)
        return logprobs, (log_volume + self.size * (HALF_LOG_TAU + 0.5)).expand_as(logprobs)

    def _log_std(self) -> Tensor:
        return self.learnt_log_std if self._std == 1 else self.learnt_log_std + math.log(self._std)

    def _density(self, errors: Tensor, log_volume: Tensor) -> Tensor:
        return (self.log_peak - log_volume).add(torch.linalg.vecdot(errors, errors), alpha=-0.5)


class Categorical(nn.Module):
    """An independent categorical per action dimension. Logits are padded to the widest, and the padding masked."""

    low: Tensor
    mask: Tensor

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        low = torch.tensor(spaces.low)
        counts = (torch.tensor(spaces.high) - low + 1).long()
        self.register_buffer("low", low, persistent=False)
        self.register_buffer("mask", (torch.arange(int(counts.max())) >= counts[:, None]) * -1e9, persistent=False)
        self.size = self.mask.numel()

    def _logprobs(self, outputs: Tensor) -> Tensor:
        return (outputs.unflatten(-1, self.mask.shape) + self.mask).log_softmax(-1)

    def sample(self, outputs: Tensor, temperature: float, generator: Generator | None) -> Prediction:
        ranks = table = self._logprobs(outputs)
        if temperature:  # the Gumbel-max trick
            ranks = table / temperature - torch.empty_like(table).exponential_(generator=generator).log()
        chosen = ranks.argmax(-1, keepdim=True)
        return Prediction(chosen[..., 0] + self.low, table.gather(-1, chosen).sum((-2, -1)))

    def score(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        table = self._logprobs(outputs)
        chosen = (actions - self.low).long()[..., None]
        return table.gather(-1, chosen).sum((-2, -1)), -(table.exp() * table).sum((-2, -1))
