"""Decoding over the prefix cache. Prompts, forced tokens and single sampled tokens are all nodes not yet computed."""

from collections import ChainMap
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sapwood.engine.backends.interface import Backend
from sapwood.engine.model.device import to_device
from sapwood.engine.sampler.request import Request
from sapwood.engine.tree.layer_states import CachedStates, KVCache
from sapwood.engine.tree.prefix_cache import Lease
from sapwood.engine.tree.prefix_tree import Branch, Tree

HIDDEN = "hidden"
"""The cache pool of final hidden states. With it, a fully cached prompt needs no forward pass."""


class TreeDecoder:
    can_retry = True
    reserve_ahead: int | None = None
    """How many tokens a request reserves beyond those it has. With None it reserves all, and is never pre-empted."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.model = backend, backend.model
        self.bytes_per_token = _bytes_per_token(backend)
        self.capacity = self.model.kv_cache_bytes // self.bytes_per_token
        self.tokens_computed = 0
        self.cache = KVCache(self.capacity)
        self._leases: dict[Request, Lease] = {}

    def admit(self, request: Request) -> bool:
        lease = self.cache.index.lease(request.weights.key, request.tokens, request.max_length, self._wanted(request))
        if lease is not None:
            self._leases[request] = lease
        return lease is not None

    def reserve(self, request: Request) -> bool:
        lease = self._leases[request]
        return len(request.tokens) <= lease.reserved or self.cache.index.reserve(lease, self._wanted(request))

    def _wanted(self, request: Request) -> int:
        return min(len(request.tokens) + (self.reserve_ahead or request.max_length), request.max_length)

    def release(self, request: Request) -> None:
        self.cache.index.release(self._leases.pop(request))

    def clear(self) -> None:
        self.cache = KVCache(self.capacity)

    def advance(self, requests: Sequence[Request]) -> tuple[list[Request], Tensor]:
        index, planned, budget = self.cache.index, set[int](), self.model.token_budget
        branches, owners, tokens, ready, last = [], [], list[int](), [], []
        for request in requests:
            lease = self._leases[request]
            index.extend(lease, request.tokens)
            start = lease.length
            while start and not ((slot := int(lease.slots[start - 1])) in index.filled or slot in planned):
                start -= 1
            stop = min(lease.length, start + budget - len(tokens))
            if stop > start:
                branches.append(Branch(lease.slots[:stop], start))
                owners.append(request)
                tokens += request.tokens[start:stop]
                planned.update(lease.slots[start:stop].tolist())
            if stop == lease.length:
                ready.append(request)
                last.append(lease.slots[stop - 1])
        if branches:
            self.fill(Tree(np.array(tokens), branches), owners)
            index.filled |= planned
            self.tokens_computed += len(tokens)
        return ready, self.hidden_at(last)

    def hidden_at(self, slots: Sequence[int]) -> Tensor:
        return self.cache.pools[HIDDEN].index_select(0, to_device(np.array(slots, np.int64), self.model.device))

    def fill(self, tree: Tree, owners: Sequence[Request]) -> None:
        """Computes the nodes and writes them to their cache slots. `owners` has each branch's request."""
        self.cache.grow()
        nodes = np.concatenate([branch.path[branch.start :] for branch in tree.branches])
        slots = to_device(nodes, self.model.device)
        images = ChainMap(*(owner.images for owner in owners if owner.images))
        self.cache.write(HIDDEN, slots, self.backend.forward(tree, images, CachedStates(self.cache, slots)))


@torch.no_grad()
def _bytes_per_token(backend: Backend) -> int:
    cache = KVCache(1)
    cache.index.lease("trial", [0], 1)
    states = CachedStates(cache, torch.zeros(1, dtype=torch.long, device=backend.model.device))
    hidden = backend.forward(backend.pack([np.zeros(1, np.int64)]), {}, states)
    return hidden.nbytes + cache.nbytes
