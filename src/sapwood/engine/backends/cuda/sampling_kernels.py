"""Draws tokens with one read of the log-probs. torch's `cumsum` over a vocabulary takes longer than the LM head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sapwood.engine.backends.vocabulary_ops import VocabularyOps

TILE = 8192


class CudaVocabularyOps(VocabularyOps):
    def inverse_cdf(self, logprobs: Tensor, uniform: Tensor) -> Tensor:
        drawn = torch.empty_like(uniform, dtype=torch.int64, memory_format=torch.contiguous_format)
        with torch.cuda.device_of(logprobs):  # Triton launches on the current device
            inverse_cdf[(len(drawn),)](
                logprobs.contiguous(), uniform.contiguous(), drawn, logprobs.shape[1], TILE, num_warps=16
            )
        return drawn


@triton.jit
def inverse_cdf(
    logprobs: tl.tensor, uniform: tl.tensor, drawn: tl.tensor, width: tl.tensor, TILE: tl.constexpr
) -> None:
    """Finds the tile from the tiles' sums, and then the column within it."""
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    own, rest, start = logprobs + row * width, tl.load(uniform + row), 0
    for begin in range(0, width, TILE):
        mass = tl.sum(tl.exp(tl.load(own + begin + at, begin + at < width, -float("inf"))), 0)
        is_passed = (start == begin) & (mass <= rest)
        start, rest = tl.where(is_passed, start + TILE, start), tl.where(is_passed, rest - mass, rest)
    shares = tl.exp(tl.load(own + start + at, start + at < width, -float("inf")))
    tl.store(drawn + row, tl.min(tl.where((tl.cumsum(shares, 0) > rest) & (shares > 0), start + at, width), 0))
