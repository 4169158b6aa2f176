"""From hidden states to the log-probs of target tokens, a few rows of logits at a time.

No [tokens, vocabulary] tensor is kept: a chunk's gradient is computed at once, or the chunk is recomputed in backward.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood.core.records import Ints
from sapwood.core.token_set import TokenSet
from sapwood.engine.backends.vocabulary_ops import VocabularyOps
from sapwood.engine.model.base_model import Model
from sapwood.engine.tree.tensors import to_device, unpack_bits

CHUNK_LOGITS = 2**23
FEW_TOKENS = 1024
"""Up to this many allowed tokens, it is faster to compute only their rows of the LM head."""


@dataclass(frozen=True)
class LogitRow:
    """One next-token distribution: a row of logits, computed once however many targets use it."""

    node: int
    temperature: float
    allowed: TokenSet | None

    @property
    def is_narrow(self) -> bool:
        return self.allowed is not None and len(self.allowed) <= FEW_TOKENS


def allowed_logits(model: Model, hidden: Tensor, allowed: Sequence[TokenSet | None]) -> tuple[Tensor, Ints | None]:
    """Logits [rows, columns], -inf outside each row's allowed set, and the columns' token ids (None for all)."""
    sets = dict.fromkeys(tokens for tokens in allowed if tokens is not None)
    if not sets:
        return model.logits(hidden), None
    if (known := model.known_tokens) and len(sets) == 1 and known in sets and None not in allowed:
        logits = model.logits(hidden)  # as in most sampling, so it needs no mask from the host
        logits[:, len(known) :] = -torch.inf
        return logits, None
    if None in allowed or max(map(len, sets)) > FEW_TOKENS:
        columns, logits = None, model.logits(hidden)
        masks = {tokens: tokens.bits(model.vocab_size) for tokens in sets}
    else:
        ids = {tokens: tokens.ids() for tokens in sets}
        columns = np.unique(np.concatenate(list(ids.values())))
        logits = model.logits(hidden, to_device(columns, hidden.device))
        masks = {tokens: TokenSet.of(columns.searchsorted(own)).bits(len(columns)) for tokens, own in ids.items()}
    every = np.full(-(-logits.shape[1] // 8), 255, np.uint8)
    banned = to_device(~np.stack([every if x is None else masks[x] for x in allowed]), hidden.device)
    return logits.masked_fill(unpack_bits(banned, logits.shape[1]), -torch.inf), columns


def tempered(logits: Tensor, temperatures: Sequence[float]) -> Tensor:
    """Divides each row of logits by its temperature. Sampler, policy and reference all take log-probs from this."""
    if any(temperature != 1 for temperature in temperatures):
        return logits / to_device(np.array(temperatures, np.float32), logits.device)[:, None]
    return logits


Pick = Callable[[Tensor, Tensor, Tensor, bool], Tensor]
"""Takes logits, and the rows and columns of targets. Gives [targets, 1 or 2]: log-probs, then if asked entropies."""
_Scorer = Callable[[Tensor], Tensor]
"""Takes a chunk of hidden states, and gives what a `Pick` does for that chunk's targets."""


def _pick(ops: VocabularyOps, logits: Tensor, rows: Tensor, columns: Tensor, entropy: bool) -> Tensor:
    logprobs = ops.log_softmax(logits)
    scores = [logprobs.flatten().index_select(0, rows * logprobs.shape[1] + columns)]
    if entropy:
        entropies = -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)  # a banned token would give 0 times infinity
        scores.append(entropies.index_select(0, rows))
    return torch.stack(scores, 1)


def score_targets(
    model: Model,
    hidden: Tensor,
    logit_rows: Sequence[LogitRow],
    targets: Ints,
    entropy: bool,
    pick: Pick | None = None,
    chunk_logits: int | None = None,
) -> Tensor:
    """Implements `Backend.logprobs`."""
    pick = pick or partial(_pick, model.backend.vocabulary_ops)
    distinct = sorted(dict.fromkeys(logit_rows), key=lambda logit_row: logit_row.is_narrow)
    number = {logit_row: row for row, logit_row in enumerate(distinct)}
    rows = np.array([number[logit_row] for logit_row in logit_rows])
    size = max(1, (chunk_logits or CHUNK_LOGITS) // model.vocab_size)
    states = hidden.index_select(0, to_device(np.array([logit_row.node for logit_row in distinct]), hidden.device))

    is_few = len(targets) <= 2 * len(hidden)  # that path keeps a gradient per target; the budget bounds only nodes
    head = model.frozen_head if hidden.is_cpu and is_few and hidden.requires_grad and not entropy else None
    scorers, order = list[_Scorer](), []
    for start in range(0, len(distinct), size):
        order.append(wanted := np.flatnonzero((rows >= start) & (rows < start + size)))
        given = model, distinct[start : start + size], rows[wanted] - start, targets[wanted]
        if head and not distinct[start].is_narrow:
            scorers.append(partial(_score_with_gradient, *given, *head))
        else:
            scorers.append(partial(_score_chunk, *given, entropy, pick))
    if head or (len(scorers) == 1 and distinct[0].is_narrow):  # then the logits that are kept are few
        scores = _score_chunks(scorers, states, size)
    else:
        scores = _Recomputed.apply(model, scorers, size, states, *_trained_in_head(model))
    return scores.index_select(0, to_device(np.concatenate(order).argsort(), hidden.device))


def _score_chunks(scorers: Sequence[_Scorer], states: Tensor, size: int) -> Tensor:
    return torch.cat([score(chunk) for score, chunk in zip(scorers, states.split(size), strict=True)])


def _trained_in_head(model: Model) -> list[Tensor]:
    tensors = model.head.weight, model.head.bias, *(model.head.lora or ())[:2]
    return [x for x in tensors if x is not None and x.requires_grad]


class _Recomputed(torch.autograd.Function):
    """Backward makes each chunk's logits again. It sums the LM head's gradient over the chunks in fp32."""

    @staticmethod
    def forward(ctx: Any, model: Model, scorers: Sequence[_Scorer], size: int, states: Tensor, *head: Tensor) -> Tensor:
        ctx.save_for_backward(states)
        ctx.model, ctx.scorers, ctx.size = model, scorers, size
        return _score_chunks(scorers, states, size)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        head, grad_states = _trained_in_head(ctx.model), []
        sums: list[Tensor] = []
        for score, chunk in zip(ctx.scorers, ctx.saved_tensors[0].detach().split(ctx.size), strict=True):
            with torch.enable_grad():
                scores = score(chunk.requires_grad_())
            grad_chunk, *of_head = torch.autograd.grad(scores, [chunk, *head], grad[: len(scores)])
            grad = grad[len(scores) :]
            grad_states.append(grad_chunk)
            sums = list(map(Tensor.add_, sums, of_head)) or [x.float() for x in of_head]
            del of_head  # each is as large as the head
        return None, None, None, torch.cat(grad_states), *sums


def _score_chunk(
    model: Model, logit_rows: Sequence[LogitRow], rows: Ints, targets: Ints, entropy: bool, pick: Pick, hidden: Tensor
) -> Tensor:
    logits, columns = allowed_logits(model, hidden, [logit_row.allowed for logit_row in logit_rows])
    logits = tempered(logits, [logit_row.temperature for logit_row in logit_rows])
    places = targets if columns is None else np.searchsorted(columns, targets)
    return pick(logits, to_device(rows, hidden.device), to_device(places, hidden.device), entropy)


def _score_with_gradient(
    model: Model, logit_rows: Sequence[LogitRow], rows: Ints, targets: Ints, head: Tensor, scale: float, hidden: Tensor
) -> Tensor:
    """Analytic gradient: d logprob / d hidden is the token's row of the LM head, minus the policy's mean row."""
    temperatures, ops = [logit_row.temperature for logit_row in logit_rows], model.backend.vocabulary_ops
    at, ids = torch.from_numpy(rows), torch.from_numpy(targets)
    with torch.no_grad():
        logits, _ = allowed_logits(model, hidden, [x.allowed for x in logit_rows])
        logprobs = ops.log_softmax(tempered(logits, temperatures))
        del logits  # so that the probabilities can take their memory
        own, weights = logprobs[at, ids], ops.probabilities(logprobs, head.dtype)
        # For a near-certain token the two rows almost cancel, and half precision would leave only noise. So the mean
        # is taken relative to that token's row.
        is_likely, origins = own > -0.5, head.new_zeros(len(hidden), head.shape[1])
        weights[at[is_likely], ids[is_likely]] = own[is_likely].expm1().to(head.dtype)
        origins[at[is_likely]] = head[ids[is_likely]]
        gradients = head[ids].float() - origins[at] - ops.mix_rows(weights, model.head)[at]
        gradients *= scale / torch.tensor(temperatures)[at, None]
    zero = ((hidden - hidden.detach()).float().index_select(0, at) * gradients).sum(1)
    return (own + zero)[:, None]
