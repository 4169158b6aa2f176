"""`VocabularyOps`: the operations on rows as wide as the vocabulary, in plain torch. A back end may have kernels."""

import torch
from torch import Tensor

from sapwood.engine.model.linear import AdaptedLinear


class VocabularyOps:
    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)

    def probabilities(self, logprobs: Tensor, dtype: torch.dtype) -> Tensor:
        """Uses softmax. `exp` gives the same, but on a CPU it is ten times as slow where results underflow."""
        return logprobs.softmax(-1).to(dtype)

    def mix_rows(self, weights: Tensor, head: AdaptedLinear) -> Tensor:
        """weights [rows, vocabulary] @ the LM head's matrix [vocabulary, hidden]"""
        return weights @ head.weight

    def inverse_cdf(self, logprobs: Tensor, uniform: Tensor) -> Tensor:
        """[rows, 1]: the first column where a row's cumulative probability passes its `uniform`, or else the width."""
        cumulative = self.probabilities(logprobs, torch.float32).cumsum_(-1)
        return torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)
