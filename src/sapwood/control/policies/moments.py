"""`Moments`: a running mean and variance that is saved with its owner."""

import torch
from torch import Tensor, nn

MIN_VARIANCE = 1e-4
"""A number that has hardly varied so far must not swamp the others when it does."""


class Moments(nn.Module):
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
