"""Samples each request's next token from its last hidden state."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sapwood.core.errors import SapwoodError
from sapwood.core.records import Ints, Token, TokenSet
from sapwood.engine.backends.logprobs import allowed_logits, probabilities, tempered
from sapwood.engine.model.base_model import Model
from sapwood.engine.sampler.request import Request
from sapwood.engine.tree.tensors import to_device

NUCLEUS_GUESS = 512
"""Top-p looks among this many tokens first, which nearly always spares it a sort of the vocabulary."""


def sample_tokens(model: Model, hidden: Tensor, requests: Sequence[Request]) -> list[tuple[Token, TokenSet | None]]:
    """hidden [requests, hidden]. Returns each token, and the set that it was drawn from."""
    allowed = [request.allowed for request in requests]
    logits, columns = allowed_logits(model, hidden, allowed)
    alike: dict[tuple[float, int, float], list[int]] = {}
    for row, params in enumerate(request.params for request in requests):
        if params.temperature and (params.top_k > 0 or params.top_p < 1):
            alike.setdefault((params.temperature, params.top_k, params.top_p), []).append(row)
    for settings, rows in alike.items():  # batched, since each read from a GPU forces a sync
        logits[rows], kept = _top_k_top_p(logits[rows], *settings)
        for row, indices in zip(rows, kept, strict=True):
            allowed[row] = TokenSet.of(indices if columns is None else columns[indices])
    logprobs = tempered(logits, [request.params.temperature or 1.0 for request in requests]).log_softmax(-1)

    # One uniform number a token, from the request's own stream, so a sample doesn't depend on the rest of its batch.
    draws = np.array([(request.random.random(), request.params.temperature == 0) for request in requests], np.float32)
    uniform, is_greedy = to_device(draws, logits.device).split(1, 1)
    cumulative = probabilities(logprobs).cumsum_(-1)
    drawn = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)
    greedy = is_greedy.bool() | (drawn == logits.shape[1])  # rounding can land past the end, or on a banned token
    greedy |= logprobs.gather(1, drawn.clamp_(max=logits.shape[1] - 1)).isinf()
    if not greedy.is_cpu or greedy.any():  # on a GPU, asking would cost more than the argmax
        drawn = torch.where(greedy, logits.argmax(-1, keepdim=True), drawn)

    both = torch.cat([logprobs.gather(1, drawn), drawn.float()], 1).cpu().numpy()  # fp32 holds any id below 2**24
    values, picks = both[:, 0].tolist(), both[:, 1].astype(np.int64)
    if not all(map(math.isfinite, values)):
        raise SapwoodError("the model's logits are NaN or infinite. If it was being trained, lower the learning rate.")
    ids = (picks if columns is None else columns[picks]).tolist()
    return list(zip(map(Token, ids, values, _top_logprobs(logprobs, columns, requests)), allowed, strict=True))


def _top_logprobs(
    logprobs: Tensor, columns: Ints | None, requests: Sequence[Request]
) -> list[tuple[tuple[int, float], ...]]:
    counts = [request.watcher.top if request.watcher else 0 for request in requests]
    if not any(counts):
        return [()] * len(requests)
    best = logprobs.topk(min(max(counts), logprobs.shape[1]))
    ids = best.indices.cpu().numpy()
    rows = zip((ids if columns is None else columns[ids]).tolist(), best.values.tolist(), counts, strict=True)
    return [tuple(pair for pair in zip(*row, strict=True) if pair[1] > -math.inf)[:count] for *row, count in rows]


def _top_k_top_p(logits: Tensor, temperature: float, top_k: int, top_p: float) -> tuple[Tensor, list[Ints]]:
    """Masks logits [rows, columns] to -inf outside top-k and then top-p. Also returns each row's kept columns."""
    scaled, width = logits / temperature, logits.shape[1]
    best = scaled.topk(min(top_k if top_k > 0 else NUCLEUS_GUESS, width))
    total = (best.values if top_k > 0 else scaled).logsumexp(1, keepdim=True)
    if top_k <= 0 and ((best.values - total).exp().sum(1) < top_p).any():
        best = scaled.topk(width)
    is_kept = best.values != -torch.inf
    if top_p < 1:
        is_kept[:, 1:] &= (best.values - total).exp().cumsum(1)[:, :-1] < top_p
    kept = logits.gather(1, best.indices).masked_fill_(~is_kept, -torch.inf)
    found = best.indices.masked_fill(~is_kept, -1).cpu().numpy()
    return torch.full_like(logits, -torch.inf).scatter_(1, best.indices, kept), [row[row >= 0] for row in found]
