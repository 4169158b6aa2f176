"""`FlowPolicy`: an action expert that denoises noise into a chunk of actions, as in Black et al. 2024, "pi0".

Behaviour cloning uses flow matching. For RL each step adds Gaussian noise, as in Zhang et al. 2025, "ReinFlow", so
that the denoising path has an exact log-prob. The path is stored in extra columns after each action.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Generator, Tensor, nn

from sapwood.control.envs.batched_env import Observations
from sapwood.control.envs.spaces import Spaces
from sapwood.control.policies.actor_critic import TanhMlp
from sapwood.control.policies.base_policy import Evaluation, Prediction
from sapwood.control.policies.distributions import HALF_LOG_TAU, ActionScaler
from sapwood.control.policies.features import FeaturePolicy


class FlowPolicy(FeaturePolicy):
    """Time runs from noise at 0 to actions at 1. Points are [rows, times, chunk, action size], in scaled units."""

    def __init__(
        self, spaces: Spaces, hidden: Sequence[int], chunk: int, steps: int, std: float, normalize: bool
    ) -> None:
        super().__init__(spaces, chunk, normalize)
        self.units, self._steps, self._std = ActionScaler(spaces), steps, std
        size = chunk * spaces.action_size
        widths = [self.feature_size + size + 1, *hidden]
        layers = (layer for shape in pairwise(widths) for layer in (nn.Linear(*shape), nn.SiLU()))
        self.expert = nn.Sequential(*layers, nn.Linear(widths[-1], size))
        self.critic = TanhMlp([self.feature_size, *hidden], 1, gain=1.0)

    def _destination(self, features: Tensor, points: Tensor, times: Tensor) -> Tensor:
        """The velocity is (destination - point) / (1 - time). A small network learns it far sooner in this form."""
        rows, count = points.shape[:2]
        context = features[:, None].expand(-1, count, -1), times.expand(rows, count)[..., None]
        return self.expert(torch.cat([*context, points.flatten(2)], dim=2)).view_as(points)

    def _euler_step(self, features: Tensor, points: Tensor, numbers: Tensor) -> Tensor:
        """`numbers` [times] is the index of the denoising step that each point takes."""
        destination = self._destination(features, points, numbers / self._steps)
        return points + (destination - points) / (self._steps - numbers)[:, None, None]

    def predict_action_batch(
        self, observations: Observations, temperature: float = 1.0, generator: Generator | None = None
    ) -> Prediction:
        features = self.features(observations)
        noise = features.new_zeros(features.shape[0], self._steps + 1, self.chunk, self.spaces.action_size)
        if temperature:
            noise.normal_(std=temperature, generator=generator)
        path = [noise[:, :1]]
        for step in range(self._steps):
            mean = self._euler_step(features, path[-1], features.new_full((1,), step))
            path.append(mean + self._std * noise[:, step + 1, None])
        actions = torch.cat([self.units.actions(path[-1]), *path[:-1]], dim=3)[:, 0]
        return Prediction(actions, self._logprobs(noise[:, 1:]))

    def default_forward(self, observations: Observations, actions: Tensor) -> Evaluation:
        features, columns = self.features(observations), actions.unflatten(2, (self._steps + 1, -1)).transpose(1, 2)
        before, after = columns[:, 1:], torch.cat([columns[:, 2:], self.units.of(columns[:, :1])], dim=1)
        means = self._euler_step(features, before, torch.arange(self._steps, device=actions.device))
        logprobs = self._logprobs((after - means) / self._std)
        return Evaluation(logprobs, self._entropy(logprobs), self.critic(features).view(-1))

    def _logprobs(self, errors: Tensor) -> Tensor:
        """Earlier denoising steps affect every action, so their log-probs go to the first, which always executes.

        The starting noise is left out: it doesn't depend on the weights.
        """
        densities = (-(errors**2) / 2 - math.log(self._std) - HALF_LOG_TAU).sum(3)
        earlier = densities[:, :-1].sum((1, 2))
        return densities[:, -1] + nn.functional.pad(earlier[:, None], (0, self.chunk - 1))

    def _entropy(self, like: Tensor) -> Tensor:
        """The entropy of the last denoising step alone, which is constant."""
        return torch.full_like(like, self.spaces.action_size * (math.log(self._std) + HALF_LOG_TAU + 0.5))

    def imitate(self, observations: Observations, actions: Tensor, generator: Generator) -> Evaluation:
        """Minus the flow-matching loss, weighted by (1 - time) squared, over the times at which a step starts."""
        target = self.units.of(actions)[:, None]
        times = target.new_empty(len(target), 1).uniform_(0, 1 - 1 / self._steps, generator=generator)
        points = torch.empty_like(target).normal_(generator=generator).lerp(target, times[..., None, None])
        losses = ((self._destination(self.features(observations), points, times) - target) ** 2).sum(3)[:, 0]
        return Evaluation(-losses, self._entropy(losses))
