"""`FeaturePolicy`: a policy that turns its observations into one vector, by running statistics and convolutions."""

import math
from abc import ABC

import torch
from torch import Tensor, nn

from sapwood.control.envs.batched_env import Observations
from sapwood.control.envs.spaces import Spaces
from sapwood.control.policies.base_policy import BasePolicy

MIN_VARIANCE = 1e-4
"""Added to the variance, so that a nearly constant dimension doesn't swamp the others when it does change."""


class RunningMoments(nn.Module):
    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    def standardised(self, rows: Tensor) -> Tensor:
        return (rows - self.mean) * (self.variance + MIN_VARIANCE).rsqrt()

    def add(self, rows: Tensor) -> None:
        """Chan et al.'s merge of two sets' moments."""
        self.count += len(rows)
        share, shift = len(rows) / self.count, rows.mean(0) - self.mean
        self.mean += share * shift
        self.variance.copy_((1 - share) * (self.variance + share * shift**2) + share * rows.var(0, correction=0))


MAX_DEVIATIONS = 10.0
IMAGE_FEATURES = 128


class FeaturePolicy(BasePolicy, ABC):
    def __init__(self, spaces: Spaces, chunk: int, normalize: bool) -> None:
        super().__init__(spaces, chunk)
        state, image = spaces.observations.get("state"), spaces.observations.get("image")
        self.moments = RunningMoments(state) if state and normalize else None
        self.encoder = _encoder(*image) if image else None
        self.feature_size = (state[0] if state else 0) + (IMAGE_FEATURES if image else 0)

    def observe(self, observations: Observations) -> None:
        if self.moments is not None:
            self.moments.add(observations["state"])

    def features(self, observations: Observations) -> Tensor:
        """[rows, feature size]"""
        state = observations.get("state")
        if self.moments is not None and state is not None:
            state = self.moments.standardised(state).clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS)
        if self.encoder is None:
            assert state is not None
            return state
        image = self.encoder(observations["image"].permute(0, 3, 1, 2) / 255 - 0.5)  # or black gives all zeros
        return image if state is None else torch.cat([state, image], dim=1)


def _orthogonal(layer: nn.Linear | nn.Conv2d) -> nn.Module:
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, math.sqrt(2))
    nn.init.zeros_(layer.bias)
    return layer


def _encoder(height: int, width: int, channels: int) -> nn.Sequential:
    """Each convolution halves the image, until it is at most 8 by 8, so that any size works."""
    layers: list[nn.Module] = []
    while not layers or max(height, width) > 8:
        wider = min(64, 16 << len(layers) // 2)
        layers += [_orthogonal(nn.Conv2d(channels, wider, 3, stride=2, padding=1)), nn.ReLU()]
        height, width, channels = (height + 1) // 2, (width + 1) // 2, wider
    last = _orthogonal(nn.Linear(height * width * channels, IMAGE_FEATURES))
    return nn.Sequential(*layers, nn.Flatten(), last, nn.ReLU())
