"""Scores a batch in pieces that fit a token budget: over the prefix tree, or unshared as padded rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from sapwood.core.images import ImageToken
from sapwood.core.records import Ints, Token
from sapwood.engine.backends.cpu.activation_reuse import Replay
from sapwood.engine.backends.generic.tree_forward import tree_forward
from sapwood.engine.backends.logprobs import CHUNK_LOGITS, Choice, score_targets, tempered_logprobs
from sapwood.engine.model.base_model import Model
from sapwood.engine.scoring.datum import Targets
from sapwood.engine.tree.prefix_tree import build_tree, split_by_subtree

_WEIGHT, _BIAS = "value_head.weight", "value_head.bias"
_GAIN = 10.0
"""Adam moves a weight by about the learning rate a step. This lets the value cover a unit reward in tens of steps."""


def new_value_head(hidden_size: int, device: torch.device) -> dict[str, Tensor]:
    """It starts at 0, so at first it sends no gradient into the policy's layers."""
    shapes = {_WEIGHT: hidden_size, _BIAS: 1}
    return {name: torch.zeros(size, device=device, requires_grad=True) for name, size in shapes.items()}


def values_of(head: Mapping[str, Tensor], hidden: Tensor) -> Tensor:
    """hidden [rows, hidden] to [rows]. The states are normalised, since their size varies a lot between models."""
    width = hidden.shape[-1]
    return _GAIN * (rms_norm(hidden.float(), (width,)) @ head[_WEIGHT] / math.sqrt(width) + head[_BIAS])


@dataclass(frozen=True)
class Scored:
    logprobs: Tensor
    """[targets], datum after datum."""
    others: dict[str, Tensor]
    """`entropy` and `values`, laid out the same way, where they were asked for."""
    tokens_computed: int


def split(model: Model, data: Sequence[Targets]) -> list[list[int]]:
    """Indices of the data that have anything to score, in pieces to pass to `score`."""
    live = [i for i, datum in enumerate(data) if len(datum.targets)]
    splitter = split_by_subtree if model.shares_prefixes else _split_by_length
    return [[live[i] for i in piece] for piece in splitter([data[i].tokens for i in live], model.token_budget)]


def score(
    model: Model,
    data: Sequence[Targets],
    entropy: bool = False,
    value_head: Mapping[str, Tensor] | None = None,
    replay: Replay | None = None,
) -> Scored:
    """One forward pass, under whichever weights the model is using."""
    forward = partial(_shared_forward, replay=replay) if model.shares_prefixes else _unshared_forward
    hidden, paths = forward(model, [datum.tokens for datum in data], {k: v for d in data for k, v in d.images.items()})
    choices = [
        Choice(node, datum.temperature, allowed)
        for datum, path in zip(data, paths, strict=True)
        for node, allowed in zip(path[datum.positions].tolist(), datum.allowed, strict=True)
    ]
    targets = np.concatenate([datum.targets for datum in data])
    scores = score_targets(model, hidden, choices, targets, entropy)
    others = {"entropy": scores[:, 1]} if entropy else {}
    if value_head:
        nodes = torch.tensor([choice.node for choice in choices], device=hidden.device)
        others["values"] = values_of(value_head, hidden.index_select(0, nodes))
    return Scored(scores[:, 0], others, len(hidden))


def rank(model: Model, tokens: Ints, top: int) -> list[Token]:
    """Each token after the first, with its log-prob and the `top` likeliest in its place."""
    hidden, (path,) = (_shared_forward if model.shares_prefixes else _unshared_forward)(model, [tokens[:-1]], {})
    size, ranked = max(1, CHUNK_LOGITS // model.vocab_size), []
    for nodes, targets in zip(
        *(torch.from_numpy(x).to(hidden.device).split(size) for x in (path, tokens[1:])), strict=True
    ):
        logprobs = tempered_logprobs(model.logits(hidden[nodes]), ())
        best = logprobs.topk(min(top, model.vocab_size))
        columns = (x.tolist() for x in (targets, logprobs.gather(1, targets[:, None])[:, 0], best.indices, best.values))
        ranked += [Token(id, own, tuple(zip(*row, strict=True))) for id, own, *row in zip(*columns, strict=True)]
    return ranked


def _shared_forward(
    model: Model, sequences: Sequence[Ints], images: Mapping[int, ImageToken], replay: Replay | None = None
) -> tuple[Tensor, list[Ints]]:
    tree = build_tree(sequences)
    inputs, player = model.inputs(tree.tokens[None], images), replay.player(tree) if replay else None
    return tree_forward(model.decoder, inputs, tree.branches, projector=player), tree.paths


def _unshared_forward(
    model: Model, sequences: Sequence[Ints], images: Mapping[int, ImageToken]
) -> tuple[Tensor, list[Ints]]:
    """Padding goes on the right, where no causal layer of any kind can see it, so no mask is needed."""
    width = max(map(len, sequences))
    tokens = np.stack([np.pad(ids, (0, width - len(ids))) for ids in sequences])
    mask = torch.ones(tokens.shape, dtype=torch.long, device=model.device)
    output = model.decoder(**model.inputs(tokens, images), attention_mask=mask, use_cache=False)
    return output.last_hidden_state.flatten(0, 1), list(np.arange(tokens.size).reshape(-1, width))


def _split_by_length(sequences: Sequence[Ints], budget: int) -> list[list[int]]:
    pieces: list[list[int]] = []
    for i in sorted(range(len(sequences)), key=lambda i: len(sequences[i])):
        if not pieces or (len(pieces[-1]) + 1) * len(sequences[i]) > budget:
            pieces.append([])
        pieces[-1].append(i)
    return pieces
