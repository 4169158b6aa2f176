"""Joins a loss function to data: builds each piece's `TokenBatch`, and sums the result."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sapwood.algorithms.losses import TokenBatch, TokenLoss, per_token
from sapwood.config.choice import LossChoice
from sapwood.core.errors import InputError
from sapwood.engine.scoring.datum import LOSS_INPUTS, Datum


class Objective:
    def __init__(self, loss_fn: str | TokenLoss, options: Mapping[str, float] | None, data: Sequence[Datum]) -> None:
        if isinstance(loss_fn, str):
            self._loss_fn = LossChoice.parse({**(options or {}), "name": loss_fn}).bind()
        else:
            self._loss_fn = partial(loss_fn, **options or {})
        # Judged on all the data, so that a missing input fails the first piece, before any gradient is added.
        self._given = [name for name in LOSS_INPUTS if all(getattr(datum, name) is not None for datum in data)]
        if len({datum.sequence_ratio_mask is None for datum in data}) > 1:
            raise InputError("give sequence_ratio_mask in every datum, or in none")
        self.metrics: dict[str, float] = defaultdict(float)
        """What the loss has logged so far, summed over tokens."""

    def loss(self, piece: Sequence[Datum], logprobs: Tensor, outputs: Mapping[str, Tensor]) -> Tensor:
        """`outputs` are whatever else the forward pass gave, each [tokens]."""
        inputs = {
            name: logprobs.new_tensor(np.concatenate([getattr(datum, name) for datum in piece], dtype=np.float32))
            for name in self._given
        }
        owners = torch.from_numpy(np.repeat(np.arange(len(piece)), [len(datum.target_tokens) for datum in piece]))
        batch = TokenBatch(logprobs, owners.to(logprobs.device), {**inputs, **outputs})
        losses = per_token(self._loss_fn, batch)
        for name, values in batch.logged.items():
            self.metrics[name] += float(values.sum())
        return (losses * logprobs.new_tensor([datum.loss_scale for datum in piece])[batch.datum]).sum()
