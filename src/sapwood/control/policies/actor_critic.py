"""`ActorCritic`: the network of the `mlp` and `cnn` policies."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Generator, Tensor, nn

from sapwood.control.envs.batched_env import Observations
from sapwood.control.envs.spaces import Spaces
from sapwood.control.policies.base_policy import Evaluation, Prediction
from sapwood.control.policies.distributions import Categorical, Gaussian
from sapwood.control.policies.features import FeaturePolicy
from sapwood.core.errors import InputError


class ActorCritic(FeaturePolicy):
    """Actor and critic are separate stacks of tanh layers. They share only the encoder of an image."""

    def __init__(
        self, spaces: Spaces, hidden: Sequence[int], chunk: int, std: float, learn_std: bool, normalize: bool
    ) -> None:
        super().__init__(spaces, chunk, normalize)
        if spaces.is_discrete and (std != 1 or not learn_std):
            raise InputError("policy.std and policy.learn_std would be ignored, because the actions are discrete")
        self.distribution = Categorical(spaces) if spaces.is_discrete else Gaussian(spaces, std, learn_std)
        widths = [self.feature_size, *hidden]
        self.actor = TanhMlp(widths, chunk * self.distribution.size, gain=0.01)
        self.critic = TanhMlp(widths, 1, gain=1.0)

    def predict_action_batch(
        self, observations: Observations, temperature: float = 1.0, generator: Generator | None = None
    ) -> Prediction:
        outputs = self.actor(self.features(observations)).unflatten(1, (self.chunk, -1))
        return self.distribution.sample(outputs, temperature, generator)

    def default_forward(self, observations: Observations, actions: Tensor) -> Evaluation:
        features = self.features(observations)
        outputs = self.actor(features).unflatten(1, (self.chunk, -1))
        return Evaluation(*self.distribution.score(outputs, actions), self.critic(features).view(-1))


class TanhMlp(nn.Module):
    """An MLP with tanh. Per-op overhead dominates at these sizes, so it has no submodules and no transposes."""

    def __init__(self, widths: Sequence[int], outputs: int, gain: float) -> None:
        super().__init__()
        self._layers = []
        for number, (inputs, width) in enumerate(pairwise([*widths, outputs])):
            weight = nn.init.orthogonal_(torch.empty(inputs, width), math.sqrt(2) if number + 1 < len(widths) else gain)
            self.register_parameter(f"weight_{number}", nn.Parameter(weight))
            self.register_parameter(f"bias_{number}", nn.Parameter(torch.zeros(width)))
            self._layers.append((f"weight_{number}", f"bias_{number}"))

    def forward(self, x: Tensor) -> Tensor:
        parameters: dict[str, Any] = self._parameters
        for number, (weight, bias) in enumerate(self._layers):
            x = torch.addmm(parameters[bias], x.tanh_() if number else x, parameters[weight])
        return x
