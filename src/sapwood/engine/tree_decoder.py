"""Decoding over the prefix cache. Prompts, forced tokens and single sampled tokens are all just unfilled nodes."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from itertools import count

import numpy as np
import torch
from torch import Tensor

from sapwood.engine.model import Model
from sapwood.engine.prefix_cache import Lease, PrefixCache
from sapwood.engine.request import Request
from sapwood.engine.tree import Branch
from sapwood.engine.tree_forward import tree_forward
from sapwood.images import ImageToken


class TreeDecoder:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.capacity = model.kv_cache_bytes // _bytes_per_token(model)
        self.tokens_computed = 0
        self._cache = PrefixCache(self.capacity)
        self._leases: dict[Request, Lease] = {}
        self._pools: list[Tensor] = []
        """[slots, ...]: keys and values layer by layer, then final hidden states, so a cached prompt needs no pass."""

    def admit(self, request: Request) -> bool:
        root = (request.weights.name, request.weights.version)
        lease = self._cache.lease(root, request.tokens, request.max_length)
        if lease is not None:
            self._leases[request] = lease
        return lease is not None

    def release(self, request: Request) -> None:
        self._cache.release(self._leases.pop(request))

    def clear(self) -> None:
        self._cache, self._pools = PrefixCache(self.capacity), []

    def advance(self, requests: Sequence[Request]) -> tuple[list[Request], list[Tensor]]:
        planned: set[int] = set()
        branches, tokens, ready = [], list[int](), []
        for request in requests:
            lease = self._leases[request]
            self._cache.extend(lease, request.tokens)
            start = lease.length
            while start and not ((slot := int(lease.slots[start - 1])) in self._cache.filled or slot in planned):
                start -= 1
            stop = min(lease.length, start + self._model.token_budget - len(tokens))
            if stop > start:
                branches.append(Branch(lease.slots[:stop], start))
                tokens += request.tokens[start:stop]
                planned.update(lease.slots[start:stop].tolist())
            if stop == lease.length:
                ready.append(request)
        if branches:
            self._fill(branches, tokens, ChainMap(*(request.images for request in requests if request.images)))
            self._cache.filled |= planned
        return ready, [self._pools[-1][self._leases[request].path[-1]] for request in ready]

    def _fill(self, branches: Sequence[Branch], tokens: Sequence[int], images: Mapping[int, ImageToken]) -> None:
        slots = torch.from_numpy(np.concatenate([branch.path[branch.start :] for branch in branches]))
        slots, pools = slots.to(self._model.device), count()

        def store(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            return self._write(next(pools), slots, key), self._write(next(pools), slots, value)

        hidden = tree_forward(self._model.decoder, self._model.inputs(np.array([tokens]), images), branches, store)
        self._write(next(pools), slots, hidden)
        self.tokens_computed += len(tokens)

    def _write(self, number: int, slots: Tensor, rows: Tensor) -> Tensor:
        """Pools grow as they fill, so a large limit costs nothing until it is needed."""
        if number == len(self._pools):
            self._pools.append(rows[:0])
        pool = self._pools[number]
        if len(pool) < self._cache.size:
            grown = pool.new_empty(min(2 * self._cache.size, self.capacity), *pool.shape[1:])
            grown[: len(pool)] = pool
            pool = self._pools[number] = grown
        return pool.index_copy_(0, slots, rows)


@torch.no_grad()
def _bytes_per_token(model: Model) -> int:
    sizes = []

    def measure(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        sizes.append(key.nbytes + value.nbytes)
        return key, value

    first = np.zeros(1, np.int64)
    return tree_forward(model.decoder, model.inputs(first[None], {}), [Branch(first, 0)], measure).nbytes + sum(sizes)
