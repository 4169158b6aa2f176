"""From hidden states to the log-probs of target tokens, a few rows of logits at a time.

Nothing of size tokens by vocabulary is ever kept: a chunk gives its gradient at once, or is recomputed in backward.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sapwood.core.records import Ints, TokenSet
from sapwood.engine.backends.cpu.matmul import product
from sapwood.engine.model.base_model import Model

CHUNK_LOGITS = 2**23
FEW_TOKENS = 1024
"""Up to this many allowed tokens, it pays to gather their rows of the head and skip the others."""


@dataclass(frozen=True)
class Choice:
    """A distribution over the next token: one row of logits, however many targets ask for it."""

    node: int
    temperature: float
    allowed: TokenSet | None

    @property
    def is_narrow(self) -> bool:
        return self.allowed is not None and len(self.allowed) <= FEW_TOKENS


def _beside(tensor: Tensor, array: NDArray[Any]) -> Tensor:
    """A blocking copy would wait for all that a GPU has queued."""
    return torch.from_numpy(array).to(tensor.device, non_blocking=tensor.is_cuda)


def allowed_logits(model: Model, hidden: Tensor, allowed: Sequence[TokenSet | None]) -> tuple[Tensor, Ints | None]:
    """Logits [rows, columns], at minus infinity outside each row's set, and the columns' ids if they are not all."""
    sets = {tokens: tokens.ids() for tokens in allowed if tokens is not None}
    if not sets:
        return model.logits(hidden), None
    columns = None
    if None not in allowed and max(map(len, sets)) <= FEW_TOKENS:
        columns = np.unique(np.concatenate(list(sets.values())))
    banned = np.zeros((len(allowed), model.vocab_size if columns is None else len(columns)), bool)
    for row, tokens in zip(banned, allowed, strict=True):
        if tokens is not None:
            row[:] = True
            row[sets[tokens] if columns is None else np.searchsorted(columns, sets[tokens])] = False
    logits = model.logits(hidden, None if columns is None else _beside(hidden, columns))
    return logits.masked_fill(_beside(hidden, banned), -torch.inf), columns


def tempered_logprobs(logits: Tensor, temperatures: Sequence[float]) -> Tensor:
    """The one definition of a token's log-prob, for sampler, policy and reference."""
    if any(temperature != 1 for temperature in temperatures):
        logits = logits / _beside(logits, np.array(temperatures, np.float32))[:, None]
    return logits.log_softmax(-1)


def probabilities(logprobs: Tensor) -> Tensor:
    """`exp` gives the same, but on a CPU it is ten times as slow where results underflow."""
    return logprobs.softmax(-1)


def score_targets(model: Model, hidden: Tensor, choices: Sequence[Choice], targets: Ints, entropy: bool) -> Tensor:
    """hidden [nodes, hidden]. Returns [targets, 1 or 2]: each one's log-prob, then if asked its choice's entropy."""
    distinct = sorted(dict.fromkeys(choices), key=lambda choice: choice.is_narrow)
    number = {choice: row for row, choice in enumerate(distinct)}
    rows = np.array([number[choice] for choice in choices])
    size = max(1, CHUNK_LOGITS // model.vocab_size)
    states = hidden.index_select(0, torch.tensor([choice.node for choice in distinct], device=hidden.device))

    is_exact = hidden.is_cpu and hidden.dtype == torch.float32  # in half precision, a slope would cancel to noise
    is_few = len(targets) <= 2 * len(hidden)  # a slope is kept for each target, and only nodes are within the budget
    head = model.frozen_head if is_exact and is_few and hidden.requires_grad and not entropy else None
    parts, order = [], []
    for start, chunk in zip(range(0, len(distinct), size), states.split(size), strict=True):
        wanted = np.flatnonzero((rows >= start) & (rows < start + size))
        arguments = (model, chunk, distinct[start : start + size], rows[wanted] - start, targets[wanted], entropy)
        if distinct[start].is_narrow:  # as are all after it, so these logits are few enough to keep
            parts.append(_score_chunk(*arguments))
        elif head:
            parts.append(_score_with_slopes(*arguments[:-1], *head))
        else:
            parts.append(checkpoint(_score_chunk, *arguments, use_reentrant=False, preserve_rng_state=False))
        order.append(wanted)
    return torch.cat(parts).index_select(0, _beside(hidden, np.concatenate(order).argsort()))


def _score_chunk(
    model: Model, hidden: Tensor, choices: Sequence[Choice], rows: Ints, targets: Ints, entropy: bool
) -> Tensor:
    logits, columns = allowed_logits(model, hidden, [choice.allowed for choice in choices])
    logprobs = tempered_logprobs(logits, [choice.temperature for choice in choices])
    cells = rows * logprobs.shape[1] + (targets if columns is None else np.searchsorted(columns, targets))
    scores = [logprobs.flatten().index_select(0, _beside(hidden, cells))]
    if entropy:
        entropies = -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)  # a banned token would give 0 times infinity
        scores.append(entropies.index_select(0, _beside(hidden, rows)))
    return torch.stack(scores, 1)


def _score_with_slopes(
    model: Model, hidden: Tensor, choices: Sequence[Choice], rows: Ints, targets: Ints, head: Tensor, scale: float
) -> Tensor:
    """A log-prob's gradient in the hidden state is its token's row of the head, less the mean row under the policy."""
    temperatures = [choice.temperature for choice in choices]
    at, ids = torch.from_numpy(rows), torch.from_numpy(targets)
    with torch.no_grad():
        logprobs = tempered_logprobs(allowed_logits(model, hidden, [x.allowed for x in choices])[0], temperatures)
        mean = product(probabilities(logprobs), head.T)
        slopes = (head[ids] - mean[at]) * (scale / torch.tensor(temperatures)[at, None])
    zero = ((hidden - hidden.detach()).index_select(0, at) * slopes).sum(1)
    return (logprobs[at, ids] + zero)[:, None]
