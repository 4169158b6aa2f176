"""From hidden states to the log-probs of target tokens, a few rows of logits at a time.

No [tokens, vocabulary] tensor is kept: a chunk's gradient is computed at once, or the chunk is recomputed in backward.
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
from sapwood.engine.backends.cpu.matmul import cpu_matmul
from sapwood.engine.model.base_model import Model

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


def _on_device_of(tensor: Tensor, array: NDArray[Any]) -> Tensor:
    """Copies `array` to `tensor`'s device. A blocking copy would wait for all of a GPU's queued work."""
    return torch.from_numpy(array).to(tensor.device, non_blocking=tensor.is_cuda)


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
    logits = model.logits(hidden, None if columns is None else _on_device_of(hidden, columns))
    return logits.masked_fill(_on_device_of(hidden, banned), -torch.inf), columns


def tempered_logprobs(logits: Tensor, temperatures: Sequence[float]) -> Tensor:
    """The one definition of a token's log-prob, for sampler, policy and reference."""
    if any(temperature != 1 for temperature in temperatures):
        logits = logits / _on_device_of(logits, np.array(temperatures, np.float32))[:, None]
    return logits.log_softmax(-1)


def probabilities(logprobs: Tensor) -> Tensor:
    """Uses softmax. `exp` gives the same, but on a CPU it is ten times as slow where results underflow."""
    return logprobs.softmax(-1)


def score_targets(model: Model, hidden: Tensor, logit_rows: Sequence[LogitRow], targets: Ints, entropy: bool) -> Tensor:
    """The default implementation of `Backend.logprobs`."""
    distinct = sorted(dict.fromkeys(logit_rows), key=lambda logit_row: logit_row.is_narrow)
    number = {logit_row: row for row, logit_row in enumerate(distinct)}
    rows = np.array([number[logit_row] for logit_row in logit_rows])
    size = max(1, CHUNK_LOGITS // model.vocab_size)
    states = hidden.index_select(0, torch.tensor([logit_row.node for logit_row in distinct], device=hidden.device))

    is_exact = hidden.is_cpu and hidden.dtype == torch.float32  # in half precision, the analytic gradient is noise
    is_few = len(targets) <= 2 * len(hidden)  # that path keeps a gradient per target; the budget bounds only nodes
    head = model.frozen_head if is_exact and is_few and hidden.requires_grad and not entropy else None
    parts, order = [], []
    for start, chunk in zip(range(0, len(distinct), size), states.split(size), strict=True):
        wanted = np.flatnonzero((rows >= start) & (rows < start + size))
        arguments = (model, chunk, distinct[start : start + size], rows[wanted] - start, targets[wanted], entropy)
        if distinct[start].is_narrow:  # later rows are narrow too, so these logits are small enough to keep
            parts.append(_score_chunk(*arguments))
        elif head:
            parts.append(_score_with_gradient(*arguments[:-1], *head))
        else:
            parts.append(checkpoint(_score_chunk, *arguments, use_reentrant=False, preserve_rng_state=False))
        order.append(wanted)
    return torch.cat(parts).index_select(0, _on_device_of(hidden, np.concatenate(order).argsort()))


def _score_chunk(
    model: Model, hidden: Tensor, logit_rows: Sequence[LogitRow], rows: Ints, targets: Ints, entropy: bool
) -> Tensor:
    logits, columns = allowed_logits(model, hidden, [logit_row.allowed for logit_row in logit_rows])
    logprobs = tempered_logprobs(logits, [logit_row.temperature for logit_row in logit_rows])
    cells = rows * logprobs.shape[1] + (targets if columns is None else np.searchsorted(columns, targets))
    scores = [logprobs.flatten().index_select(0, _on_device_of(hidden, cells))]
    if entropy:
        entropies = -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)  # a banned token would give 0 times infinity
        scores.append(entropies.index_select(0, _on_device_of(hidden, rows)))
    return torch.stack(scores, 1)


def _score_with_gradient(
    model: Model, hidden: Tensor, logit_rows: Sequence[LogitRow], rows: Ints, targets: Ints, head: Tensor, scale: float
) -> Tensor:
    """Analytic gradient: d logprob / d hidden is the token's row of the LM head, minus the policy's mean row."""
    temperatures = [logit_row.temperature for logit_row in logit_rows]
    at, ids = torch.from_numpy(rows), torch.from_numpy(targets)
    with torch.no_grad():
        logprobs = tempered_logprobs(allowed_logits(model, hidden, [x.allowed for x in logit_rows])[0], temperatures)
        mean = cpu_matmul(probabilities(logprobs), head.T)
        gradients = (head[ids] - mean[at]) * (scale / torch.tensor(temperatures)[at, None])
    zero = ((hidden - hidden.detach()).index_select(0, at) * gradients).sum(1)
    return (logprobs[at, ids] + zero)[:, None]
