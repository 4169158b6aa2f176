"""Decoding over the prefix cache. Prompts, forced tokens and single sampled tokens are all nodes not yet computed."""

from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from sapwood.engine.backends.interface import MAX_RUNNING, Backend
from sapwood.engine.sampler.request import Request
from sapwood.engine.tree.layer_states import CachedStates, KVCache
from sapwood.engine.tree.prefix_cache import Lease
from sapwood.engine.tree.prefix_tree import Branch, Tree
from sapwood.engine.tree.tensors import to_device

HIDDEN = "hidden"
"""The cache pool of final hidden states. With it, a fully cached prompt needs no forward pass."""
MAX_STATES = 1024
"""Recurrent states take half of the cache's memory, up to this many. A quarter of them are left for idle slots."""


class TreeDecoder:
    def __init__(self, backend: Backend, sizes: tuple[int, int] | None = None) -> None:
        """`sizes` are those of `measure_states`, if they are known."""
        self.backend, self.model = backend, backend.model
        self.token_bytes, self.state_bytes = sizes or measure_states(backend)
        self.cache_bytes, self.tokens_computed = self.model.kv_cache_bytes, 0
        self.cache = KVCache()
        self._leases: dict[Request, Lease] = {}
        self._reached: dict[Request, int] = {}
        """With recurrent layers, the slot whose state each request goes on from."""
        self.reset_cache()

    def reset_cache(self) -> None:
        self.capacity, states, self._max_leases = cache_capacities(self.cache_bytes, self.token_bytes, self.state_bytes)
        self.cache.reset(self.capacity, states)

    def admit(self, request: Request) -> bool:
        if len(self._leases) >= self._max_leases:
            return False
        lease = self.cache.index.lease(request.weights.key, request.tokens, request.max_length, self._wanted(request))
        if lease is not None:
            self._leases[request] = lease
        return lease is not None

    def reserve(self, request: Request) -> bool:
        lease = self._leases[request]
        return len(request.tokens) <= lease.reserved or self.cache.index.reserve(lease, self._wanted(request))

    def _wanted(self, request: Request) -> int:
        """The length to reserve room for. At its longest, a request is never pre-empted."""
        return request.max_length

    def release(self, request: Request) -> None:
        self.cache.index.release(self._leases.pop(request))
        self.cache.states.mid_reply.discard(self._reached.pop(request, -1))  # the next turn may go on from there

    def use_less_memory(self) -> bool:
        return self.model.halve_budget()

    def before_moving(self) -> None:
        """Called before the cache's tensors move, to drop whatever holds their addresses."""

    def clear(self) -> None:
        self.cache = KVCache()
        self.reset_cache()

    def advance(self, requests: Sequence[Request]) -> tuple[list[Request], Tensor]:
        index, planned, budget = self.cache.index, set[int](), self.model.token_budget
        branches, owners, tokens, ready, last, reached = [], [], list[int](), [], [], {}
        for request in requests:
            lease = self._leases[request]
            index.extend(lease, request.tokens)
            start = lease.length if lease.last in index.filled else self._resume_at(lease, planned)
            stop = min(lease.length, start + max(0, budget - len(tokens)))
            if stop > start:
                stop = self.model.image_end(request.tokens, stop, request.images)
                branches.append(Branch(lease.slots[:stop], start))
                owners.append(request)
                tokens += request.tokens[start:stop]
                planned.update(lease.slots[start:stop].tolist())
            if stop == lease.length:
                ready.append(request)
                last.append(lease.slots[stop - 1])
            if stop and self.state_bytes:
                reached[request] = int(lease.slots[stop - 1])
        self._reached |= reached
        if branches:
            with self._states_for(branches, owners, planned) as state_rows:
                self.fill(Tree(np.array(tokens), branches, sequences=[x.tokens for x in owners]), owners, state_rows)
            index.filled |= planned
            self.tokens_computed += len(tokens)
        return ready, self.hidden_at(last)

    def _resume_at(self, lease: Lease, planned: Collection[int]) -> int:
        """How much of the lease's path needn't be computed."""
        start, filled, states = lease.length, self.cache.index.filled, self.cache.states.rows
        while start and (slot := int(lease.slots[start - 1])) not in planned:
            if slot in filled and (not self.state_bytes or slot in states):
                break
            start -= 1
        return start

    @contextmanager
    def _states_for(
        self, branches: Sequence[Branch], owners: Sequence[Request], planned: Collection[int]
    ) -> Iterator[Mapping[int, int]]:
        if not self.state_bytes:
            yield {}
            return
        parents = (int(branch.path[branch.start - 1]) for branch in branches if branch.start)
        ends = {
            int(branch.path[-1]): len(branch.path) > x.prompt_length for branch, x in zip(branches, owners, strict=True)
        }
        forks = [slot for branch in branches for slot in self.cache.index.forks(branch.path[branch.start :].tolist())]
        with self.assigning_states([slot for slot in parents if slot not in planned], planned, ends, forks) as rows:
            yield rows

    @contextmanager
    def assigning_states(
        self, sources: Sequence[int], computed: Collection[int], ends: Mapping[int, bool], forks: Sequence[int] = ()
    ) -> Iterator[Mapping[int, int]]:
        """The state cache's rows for a pass. `ends` has each branch's last slot, and whether that is in a reply."""
        states = self.cache.states
        with states.assigning(sources, computed, [*ends, *forks], set(self._reached.values())) as rows:
            yield rows
        states.mid_reply.update(slot for slot, is_in_reply in ends.items() if is_in_reply)

    def hidden_at(self, slots: Sequence[int]) -> Tensor:
        return self.cache.pools[HIDDEN].index_select(0, to_device(np.array(slots, np.int64), self.model.device))

    def fill(self, tree: Tree, owners: Sequence[Request], state_rows: Mapping[int, int]) -> None:
        """Computes the nodes and writes them to their cache slots. `owners` has each branch's request."""
        self.cache.grow(self.before_moving)
        nodes = np.concatenate([branch.path[branch.start :] for branch in tree.branches])
        slots, ends = to_device(nodes, self.model.device), np.intersect1d(nodes, list(state_rows)).astype(np.int64)
        images = ChainMap(*(owner.images for owner in owners if owner.images))
        states = CachedStates(self.cache, slots, state_rows, ends)
        self.cache.write(HIDDEN, slots, self.backend.forward(tree, images, states))


def cache_capacities(cache_bytes: int, token_bytes: int, state_bytes: int) -> tuple[int, int, int]:
    """How many tokens, recurrent states and running requests a cache holds."""
    states = state_bytes and min(MAX_STATES, max(1, cache_bytes // 2 // state_bytes))
    requests = min(MAX_RUNNING, states - states // 4) if states else MAX_RUNNING
    return max(0, cache_bytes - states * state_bytes) // token_bytes, states, requests


@torch.no_grad()
def measure_states(backend: Backend) -> tuple[int, int]:
    """The bytes that the cache takes for a token, and for the recurrent layers' states at one token."""
    cache, first = KVCache(), np.zeros(1, np.int64)
    cache.reset(1, 0)
    cache.index.lease("trial", [0], 1)
    states = CachedStates(cache, to_device(first, backend.model.device), {0: 0}, first)
    with backend.model.in_trial():
        hidden = backend.forward(backend.pack([first]), {}, states)
    state_bytes = sum(pool.nbytes for pool in cache.states.pools.values())
    return hidden.nbytes + cache.nbytes - state_bytes, state_bytes
