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
INSTRUCTION_FEATURES = 32
RUN_BYTES = 12
"""Long enough to span neighbouring words, and to make one changed letter change many runs."""
BUCKETS = 1021
"""A prime."""


class FeaturePolicy(BasePolicy, ABC):
    """Each camera has its own convolutions."""

    def __init__(self, spaces: Spaces, chunk: int, normalize: bool) -> None:
        super().__init__(spaces, chunk)
        shapes, state = spaces.observations, spaces.observations.get("state")
        self.moments = RunningMoments(state) if state and normalize else None
        # Sorted, since `Spaces` are equal in any order. Checkpoints name the first camera's weights `encoder`.
        self._encoders = {f"encoder_{n}" if n else "encoder": name for n, name in enumerate(sorted(spaces.cameras))}
        for attribute, camera in self._encoders.items():
            self.add_module(attribute, _encoder(*shapes[camera]))
        self.instruction = InstructionEncoder() if "instruction" in shapes else None
        self.feature_size = (state[0] if state else 0) + IMAGE_FEATURES * len(self._encoders)
        self.feature_size += INSTRUCTION_FEATURES if self.instruction else 0

    def observe(self, observations: Observations) -> None:
        if self.moments is not None:
            self.moments.add(observations["state"])

    def features(self, observations: Observations) -> Tensor:
        """[rows, feature size]"""
        parts = [observations["state"]] if "state" in self.spaces.observations else []
        if self.moments is not None:
            parts = [self.moments.standardised(parts[0]).clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS)]
        for attribute, camera in self._encoders.items():
            frames = observations[camera].permute(0, 3, 1, 2) / 255 - 0.5  # or black gives all zeros
            parts.append(self.get_submodule(attribute)(frames))
        if self.instruction is not None:
            parts.append(self.instruction(observations["instruction"]))
        return torch.cat(parts, dim=1) if parts[1:] else parts[0]


class InstructionEncoder(nn.Module):
    """A learnt embedding of an instruction's hashed runs of bytes. It tells tasks apart, and knows no language."""

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(BUCKETS, INSTRUCTION_FEATURES))

    def forward(self, text: Tensor) -> Tensor:
        """`text` is uint8 [rows, bytes]. Each byte is hashed with those before it, so word order counts."""
        padded, size = nn.functional.pad(text.long(), (RUN_BYTES - 1, 0)), text.shape[1]
        hashes = padded[:, :size]
        for start in range(1, RUN_BYTES):
            hashes = (hashes * 257 + padded[:, start : start + size]) % BUCKETS
        is_text = (text > 0).to(self.table.dtype)
        counts = is_text.new_zeros(text.shape[0], BUCKETS).scatter_add(1, hashes, is_text)
        return nn.functional.normalize(counts, dim=1) @ self.table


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
