"""Decoding over the prefix cache. Prompts, forced tokens and single sampled tokens are all just unfilled nodes."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from itertools import count

import numpy as np
import torch
from torch import Tensor

from sapwood.core.images import FIRST_IMAGE_ID
from sapwood.engine.backends.cpu.merged_lora import Fused
from sapwood.engine.backends.cuda.graphs import Graphs
from sapwood.engine.backends.generic.blocks import Block
from sapwood.engine.backends.generic.tree_forward import KeyStore, Pass, tree_forward
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.weights import Weights
from sapwood.engine.sampler.request import Request
from sapwood.engine.tree.prefix_cache import Lease, PrefixCache
from sapwood.engine.tree.prefix_tree import Branch


class TreeDecoder:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.capacity = model.kv_cache_bytes // _bytes_per_token(model)
        self.tokens_computed = 0
        self._cache = PrefixCache(self.capacity)
        self._leases: dict[Request, Lease] = {}
        self._pools: list[Tensor] = []
        """[slots, ...]: keys and values layer by layer, then final hidden states, so a cached prompt needs no pass."""
        self._graphs, self._fused = Graphs(model.device), Fused(model)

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
        self._graphs.clear()
        self._fused.clear()

    def advance(self, requests: Sequence[Request]) -> tuple[list[Request], list[Tensor]]:
        planned: set[int] = set()
        branches, owners, tokens, ready = [], [], list[int](), []
        for request in requests:
            lease = self._leases[request]
            self._cache.extend(lease, request.tokens)
            start = lease.length
            while start and not ((slot := int(lease.slots[start - 1])) in self._cache.filled or slot in planned):
                start -= 1
            stop = min(lease.length, start + self._model.token_budget - len(tokens))
            if stop > start:
                branches.append(Branch(lease.slots[:stop], start))
                owners.append(request)
                tokens += request.tokens[start:stop]
                planned.update(lease.slots[start:stop].tolist())
            if stop == lease.length:
                ready.append(request)
        if branches:
            self._fill(requests[0].weights, branches, owners, tokens)
            self._cache.filled |= planned
            self.tokens_computed += len(tokens)
        return ready, [self._pools[-1][self._leases[request].path[-1]] for request in ready]

    def _fill(
        self, weights: Weights, branches: Sequence[Branch], owners: Sequence[Request], tokens: Sequence[int]
    ) -> None:
        model = self._model
        self._grow()
        is_graphed = model.cuda_graphs and self._pools and max(tokens) < FIRST_IMAGE_ID
        if is_graphed and self._graphs.run(self._step, weights, branches, tokens):
            return
        slots = torch.from_numpy(np.concatenate([branch.path[branch.start :] for branch in branches])).to(model.device)
        inputs = model.inputs(np.array([tokens]), ChainMap(*(owner.images for owner in owners if owner.images)))
        recorder = None
        if weights.replay and weights.replay.is_open:
            runs = [(x.tokens[: len(branch.path)], branch.start) for x, branch in zip(owners, branches, strict=True)]
            recorder = weights.replay.recorder(runs, self._cache.bound)
        store, finish = self._writers(slots)
        finish(tree_forward(model.decoder, inputs, branches, store, recorder or self._fused.projector(weights)))

    def _step(self, tokens: Tensor, positions: Tensor, slots: Tensor, block: Block) -> None:
        store, finish = self._writers(slots)
        finish(Pass([block], store).run(self._model.decoder, {"input_ids": tokens}, positions))

    def _writers(self, slots: Tensor) -> tuple[KeyStore, Callable[[Tensor], Tensor]]:
        """For a pass's keys and values, and then for its hidden states."""
        numbers = count()

        def write(rows: Tensor) -> Tensor:
            if (number := next(numbers)) == len(self._pools):
                self._pools.append(rows.new_empty(self._cache.bound, *rows.shape[1:]))
            return self._pools[number].index_copy_(0, slots, rows)

        return (lambda key, value: (write(key), write(value))), write

    def _grow(self) -> None:
        """Pools grow as they fill, so a large limit costs nothing until it is needed."""
        for number, pool in enumerate(self._pools):
            if len(pool) < self._cache.size:
                self._graphs.clear()
                size = min(max(2 * len(pool), self._cache.bound), self.capacity)
                self._pools[number] = pool.new_empty(size, *pool.shape[1:])
                self._pools[number][: len(pool)] = pool


@torch.no_grad()
def _bytes_per_token(model: Model) -> int:
    sizes = []

    def measure(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        sizes.append(key.nbytes + value.nbytes)
        return key, value

    first = np.zeros(1, np.int64)
    return tree_forward(model.decoder, model.inputs(first[None], {}), [Branch(first, 0)], measure).nbytes + sum(sizes)
