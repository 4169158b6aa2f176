"""Samples each request's next token from its last hidden state."""

import math
from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from sapwood.core.errors import SapwoodError
from sapwood.core.records import Token
from sapwood.core.token_set import TokenSet
from sapwood.engine.backends.logprobs import allowed_logits, tempered
from sapwood.engine.backends.vocabulary_ops import VocabularyOps
from sapwood.engine.model.base_model import Model
from sapwood.engine.sampler.request import Request
from sapwood.engine.tree.tensors import pack_bits, to_device, to_host

NUCLEUS_GUESS = 512
"""On a CPU, top-p looks among this many tokens first, which nearly always spares it a sort of the vocabulary."""


def sample_tokens(model: Model, hidden: Tensor, requests: Sequence[Request]) -> list[tuple[Token, TokenSet | None]]:
    """hidden [requests, hidden]. Returns each token, and the set that it was drawn from. It reads a GPU only once."""
    allowed = [request.allowed or model.known_tokens for request in requests]
    logits, columns = allowed_logits(model, hidden, allowed)
    filtered, kept = _filter(logits, requests)
    ops = model.backend.vocabulary_ops
    logprobs = ops.log_softmax(tempered(logits, [request.params.temperature or 1.0 for request in requests]))
    drawn = _draw(ops, logits, logprobs, requests)
    counts = [request.watcher.top if request.watcher else 0 for request in requests]
    shown = torch.cat([drawn, logprobs.topk(min(max(counts), logits.shape[1])).indices], 1) if any(counts) else drawn
    places, values, *masks = to_host(shown, logprobs.gather(1, shown), *kept)

    if not np.isfinite(values[:, 0]).all():
        raise SapwoodError("the model's logits are NaN or infinite. If it was being trained, lower the learning rate.")
    for row, bits in zip(filtered, chain(*masks), strict=True):
        own = TokenSet.of_bits(bits)
        allowed[row] = own if columns is None else TokenSet.of(columns[own.ids()])
    ids = (places if columns is None else columns[places]).tolist()
    return list(zip(map(_token, ids, values.tolist(), counts), allowed, strict=True))


def _token(ids: list[int], logprobs: list[float], top: int) -> Token:
    """The first entry was drawn, and the others are the likeliest."""
    if not top:
        return Token(ids[0], logprobs[0])
    likeliest = (pair for pair in zip(ids[1:], logprobs[1:], strict=True) if pair[1] > -math.inf)
    return Token(ids[0], logprobs[0], tuple(likeliest)[:top])


def _draw(ops: VocabularyOps, logits: Tensor, logprobs: Tensor, requests: Sequence[Request]) -> Tensor:
    """[rows, 1]. A token takes one uniform number from its request's own stream, so the batch doesn't affect it."""
    draws = np.array([(request.random.random(), request.params.temperature == 0) for request in requests], np.float32)
    uniform, is_greedy = to_device(draws, logits.device).split(1, 1)
    drawn = ops.inverse_cdf(logprobs, uniform)
    greedy = is_greedy.bool() | (drawn == logits.shape[1])  # rounding can land past the end, or on a banned token
    greedy |= logprobs.gather(1, drawn.clamp_(max=logits.shape[1] - 1)).isinf()
    if not greedy.is_cpu or greedy.any():  # on a GPU, asking would cost more than the argmax
        drawn = torch.where(greedy, logits.argmax(-1, keepdim=True), drawn)
    return drawn


def _filter(logits: Tensor, requests: Sequence[Request]) -> tuple[list[int], list[Tensor]]:
    """Applies top-k and top-p in place. Returns the rows that have them, and packed masks of what those rows kept."""
    alike: dict[tuple[float, int, float], list[int]] = {}
    for row, params in enumerate(request.params for request in requests):
        if params.temperature and (params.top_k > 0 or params.top_p < 1):
            alike.setdefault((params.temperature, params.top_k, params.top_p), []).append(row)
    masks = []
    for settings, rows in alike.items():
        own = logits.index_select(0, index := to_device(np.array(rows), logits.device))
        is_kept = _top_k_top_p(own, *settings)
        logits.index_copy_(0, index, own.masked_fill_(~is_kept, -torch.inf))
        masks.append(pack_bits(is_kept))
    return list(chain(*alike.values())), masks


def _top_k_top_p(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """Which of logits [rows, columns] are within top-k and then top-p."""
    scaled, width = logits / temperature, logits.shape[1]
    count = min(width, top_k if top_k > 0 else NUCLEUS_GUESS if logits.is_cpu else width)
    best = scaled.topk(count) if count < width else scaled.sort(descending=True)
    total = (best.values if top_k > 0 else scaled).logsumexp(1, keepdim=True)
    if top_k <= 0 and count < width and ((best.values - total).exp().sum(1) < top_p).any():
        best = scaled.sort(descending=True)
    is_kept = best.values != -torch.inf
    if top_p < 1:
        is_kept[:, 1:] &= (best.values - total).exp_().cumsum_(1)[:, :-1] < top_p
    return torch.zeros_like(logits, dtype=torch.bool).scatter_(1, best.indices, is_kept)
