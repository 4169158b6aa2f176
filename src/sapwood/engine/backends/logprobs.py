"""From hidden states to the log-probs of target tokens, a few rows of logits at a time.

No [tokens, vocabulary] tensor is kept: a chunk's gradient is computed at once, or the chunk is recomputed in backward.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sapwood.core.records import Ints, TokenSet
from sapwood.engine.backends.cpu.matmul import cpu_matmul
from sapwood.engine.model.base_model import Model
from sapwood.engine.tree.tensors import to_device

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
    logits = model.logits(hidden, None if columns is None else to_device(columns, hidden.device))
    return logits.masked_fill(to_device(banned, hidden.device), -torch.inf), columns


def tempered(logits: Tensor, temperatures: Sequence[float]) -> Tensor:
    """Divides each row of logits by its temperature. Sampler, policy and reference all take log-probs from this."""
    if any(temperature != 1 for temperature in temperatures):
        return logits / to_device(np.array(temperatures, np.float32), logits.device)[:, None]
    return logits


def probabilities(logprobs: Tensor) -> Tensor:
    """Uses softmax. `exp` gives the same, but on a CPU it is ten times as slow where results underflow."""
    return logprobs.softmax(-1)


Pick = Callable[[Tensor, Tensor, Tensor, bool], Tensor]
"""Takes logits, and the rows and columns of targets. Gives [targets, 1 or 2]: log-probs, then if asked entropies."""


def pick(logits: Tensor, rows: Tensor, columns: Tensor, entropy: bool) -> Tensor:
    logprobs = logits.log_softmax(-1)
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
    pick: Pick = pick,
    chunk_logits: int | None = None,
) -> Tensor:
    """Implements `Backend.logprobs`."""
    distinct = sorted(dict.fromkeys(logit_rows), key=lambda logit_row: logit_row.is_narrow)
    number = {logit_row: row for row, logit_row in enumerate(distinct)}
    rows = np.array([number[logit_row] for logit_row in logit_rows])
    size = max(1, (chunk_logits or CHUNK_LOGITS) // model.vocab_size)
    states = hidden.index_select(0, to_device(np.array([logit_row.node for logit_row in distinct]), hidden.device))

    is_exact = hidden.is_cpu and hidden.dtype == torch.float32  # in half precision, the analytic gradient is noise
    is_few = len(targets) <= 2 * len(hidden)  # that path keeps a gradient per target; the budget bounds only nodes
    head = model.frozen_head if is_exact and is_few and hidden.requires_grad and not entropy else None
    parts, order = [], []
    for start, chunk in zip(range(0, len(distinct), size), states.split(size), strict=True):
        wanted = np.flatnonzero((rows >= start) & (rows < start + size))
        arguments = (model, chunk, distinct[start : start + size], rows[wanted] - start, targets[wanted])
        if distinct[start].is_narrow:  # later rows are narrow too, so these logits are small enough to keep
            parts.append(_score_chunk(*arguments, entropy, pick))
        elif head:
            parts.append(_score_with_gradient(*arguments, *head))
        else:
            given = *arguments, entropy, pick
            parts.append(checkpoint(_score_chunk, *given, use_reentrant=False, preserve_rng_state=False))
        order.append(wanted)
    return torch.cat(parts).index_select(0, to_device(np.concatenate(order).argsort(), hidden.device))


def _score_chunk(
    model: Model, hidden: Tensor, logit_rows: Sequence[LogitRow], rows: Ints, targets: Ints, entropy: bool, pick: Pick
) -> Tensor:
    logits, columns = allowed_logits(model, hidden, [logit_row.allowed for logit_row in logit_rows])
    logits = tempered(logits, [logit_row.temperature for logit_row in logit_rows])
    places = targets if columns is None else np.searchsorted(columns, targets)
    return pick(logits, to_device(rows, hidden.device), to_device(places, hidden.device), entropy)


def _score_with_gradient(
    model: Model, hidden: Tensor, logit_rows: Sequence[LogitRow], rows: Ints, targets: Ints, head: Tensor, scale: float
) -> Tensor:
    """Analytic gradient: d logprob / d hidden is the token's row of the LM head, minus the policy's mean row."""
    temperatures = [logit_row.temperature for logit_row in logit_rows]
    at, ids = torch.from_numpy(rows), torch.from_numpy(targets)
    with torch.no_grad():
        logits, _ = allowed_logits(model, hidden, [x.allowed for x in logit_rows])
        logprobs = tempered(logits, temperatures).log_softmax(-1)
        mean = cpu_matmul(probabilities(logprobs), head.T)
        gradients = (head[ids] - mean[at]) * (scale / torch.tensor(temperatures)[at, None])
    zero = ((hidden - hidden.detach()).index_select(0, at) * gradients).sum(1)
    return (logprobs[at, ids] + zero)[:, None]
