"""Decoding over the prefix cache. Prompts, forced tokens and single sampled tokens are all nodes not yet computed."""

from collections import ChainMap
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sapwood.engine.backends.interface import Backend
from sapwood.engine.sampler.request import Request
from sapwood.engine.tree.layer_states import CachedStates, KVCache
from sapwood.engine.tree.prefix_cache import Lease
from sapwood.engine.tree.prefix_tree import Branch, Tree

HIDDEN = "hidden"
"""The cache pool of final hidden states. With it, a fully cached prompt needs no forward pass."""


class TreeDecoder:
    can_retry = True

    def __init__(self, backend: Backend) -> None:
        self.backend, self.model = backend, backend.model
        self.capacity = self.model.kv_cache_bytes // _bytes_per_token(backend)
        self.tokens_computed = 0
        self.cache = KVCache(self.capacity)
        self._leases: dict[Request, Lease] = {}

    def admit(self, request: Request) -> bool:
        lease = self.cache.index.lease(request.weights.key, request.tokens, request.max_length)
        if lease is not None:
            self._leases[request] = lease
        return lease is not None

    def release(self, request: Request) -> None:
        self.cache.index.release(self._leases.pop(request))

    def clear(self) -> None:
        self.cache = KVCache(self.capacity)

    def advance(self, requests: Sequence[Request]) -> tuple[list[Request], list[Tensor]]:
        index, planned = self.cache.index, set[int]()
        branches, owners, tokens, ready = [], [], list[int](), []
        for request in requests:
            lease = self._leases[request]
            index.extend(lease, request.tokens)
            start = lease.length
            while start and not ((slot := int(lease.slots[start - 1])) in index.filled or slot in planned):
                start -= 1
            stop = min(lease.length, start + self.model.token_budget - len(tokens))
            if stop > start:
                branches.append(Branch(lease.slots[:stop], start))
                owners.append(request)
                tokens += request.tokens[start:stop]
                planned.update(lease.slots[start:stop].tolist())
            if stop == lease.length:
                ready.append(request)
        if branches:
            self.fill(Tree(np.array(tokens), branches), owners)
            index.filled |= planned
            self.tokens_computed += len(tokens)
        return ready, [self.cache.pools[HIDDEN][self._leases[request].path[-1]] for request in ready]

    def fill(self, tree: Tree, owners: Sequence[Request]) -> None:
        """Computes the nodes and writes them to their cache slots. `owners` has each branch's request."""
        self.cache.grow()
        nodes = np.concatenate([branch.path[branch.start :] for branch in tree.branches])
        slots = torch.from_numpy(nodes).to(self.model.device)
        images = ChainMap(*(owner.images for owner in owners if owner.images))
        self.cache.write(HIDDEN, slots, self.backend.forward(tree, images, CachedStates(self.cache, slots)))


@torch.no_grad()
def _bytes_per_token(backend: Backend) -> int:
    cache = KVCache(1)
    cache.index.lease("trial", [0], 1)
    states = CachedStates(cache, torch.zeros(1, dtype=torch.long, device=backend.model.device))
    hidden = backend.forward(backend.pack([np.zeros(1, np.int64)]), {}, states)
    return hidden.nbytes + sum(pool.nbytes for pool in cache.pools.values())
