"""Scores a micro-batch: its targets' log-probs and, where they are wanted, entropies and a critic's values."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from sapwood.core.records import Ints, Token
from sapwood.engine.backends.logprobs import CHUNK_LOGITS, LogitRow
from sapwood.engine.model.base_model import Model
from sapwood.engine.scoring.datum import Targets

_WEIGHT, _BIAS = "value_head.weight", "value_head.bias"
_GAIN = 10.0
"""Output gain. Adam moves a weight by about the learning rate a step, so this lets a value reach 1 in tens of steps."""


def new_value_head(hidden_size: int, device: torch.device) -> dict[str, Tensor]:
    """A linear critic on the last hidden state. It starts at 0, so at first it sends no gradient into the policy."""
    shapes = {_WEIGHT: hidden_size, _BIAS: 1}
    return {name: torch.zeros(size, device=device, requires_grad=True) for name, size in shapes.items()}


def values_of(head: Mapping[str, Tensor], hidden: Tensor) -> Tensor:
    """hidden [rows, hidden] to [rows]. The states are normalised, since their size varies a lot between models."""
    width = hidden.shape[-1]
    return _GAIN * (rms_norm(hidden.float(), (width,)) @ head[_WEIGHT] / math.sqrt(width) + head[_BIAS])


@dataclass(frozen=True)
class Scored:
    outputs: dict[str, Tensor]
    """`logprobs` and, where they were asked for, `entropy` and `values`. Each is [targets], concatenated in order."""
    tokens_computed: int


def score(
    model: Model, data: Sequence[Targets], entropy: bool = False, value_head: Mapping[str, Tensor] | None = None
) -> Scored:
    """One forward pass, under whichever weights the model is using."""
    tree = model.backend.pack([datum.tokens for datum in data])
    hidden = model.backend.forward(tree, {id: token for datum in data for id, token in datum.images.items()})
    rows = [
        LogitRow(node, datum.temperature, allowed)
        for datum, path in zip(data, tree.paths, strict=True)
        for node, allowed in zip(path[datum.positions].tolist(), datum.allowed, strict=True)
    ]
    targets = np.concatenate([datum.targets for datum in data])
    scores = model.backend.logprobs(hidden, rows, targets, entropy)
    outputs = {"logprobs": scores[:, 0]} | ({"entropy": scores[:, 1]} if entropy else {})
    if value_head:
        nodes = torch.tensor([row.node for row in rows], device=hidden.device)
        outputs["values"] = values_of(value_head, hidden.index_select(0, nodes))
    return Scored(outputs, len(hidden))


def rank(model: Model, tokens: Ints, top: int) -> list[Token]:
    """Each token after the first, with its log-prob and the `top` likeliest tokens at its position."""
    tree = model.backend.pack([tokens[:-1]])
    hidden, (path,) = model.backend.forward(tree, {}), tree.paths
    size, ranked = max(1, CHUNK_LOGITS // model.vocab_size), []
    for nodes, targets in zip(
        *(torch.from_numpy(x).to(hidden.device).split(size) for x in (path, tokens[1:])), strict=True
    ):
        logprobs = model.logits(hidden[nodes]).log_softmax(-1)
        best = logprobs.topk(min(top, model.vocab_size))
        columns = (x.tolist() for x in (targets, logprobs.gather(1, targets[:, None])[:, 0], best.indices, best.values))
        ranked += [Token(id, own, tuple(zip(*row, strict=True))) for id, own, *row in zip(*columns, strict=True)]
    return ranked
