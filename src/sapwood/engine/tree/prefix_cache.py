"""Which cache slot holds which token: one prefix tree per weight version, within a fixed number of slots.

A request leases the nodes on its path, and reserves room for all that it may still add, so it never has to be evicted.
Nodes that nobody leases stay for later turns until their slots are needed, least recently used first.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from sapwood.core.records import Ints

_Edge = tuple[Hashable, int]
"""A node's parent and its token. The parent is a slot or, for a first token, the weights' cache key."""


@dataclass
class Lease:
    root: Hashable
    slots: Ints
    """Room for the request's longest path, of which the first `length` are in use."""
    length: int = 0

    @property
    def path(self) -> Ints:
        return self.slots[: self.length]


class PrefixCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.filled: set[int] = set()
        """Slots whose keys have been computed. On any path these come first."""
        self._slots: dict[_Edge, int] = {}
        self._edges: list[_Edge] = []
        self._leases: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._reserved = 0

    @property
    def size(self) -> int:
        """How many slots have been used. They are numbered from 0."""
        return len(self._edges)

    @property
    def bound(self) -> int:
        """An upper bound on `size` once every current lease reaches its maximum length."""
        return min(self.size + self._reserved, self.capacity)

    def lease(self, root: Hashable, tokens: Sequence[int], max_length: int) -> Lease | None:
        """A lease on `tokens` that may grow to `max_length`, or None while there is no room for that."""
        needed, parent = max_length, root
        for token in tokens:
            slot = self._slots.get((parent, token))
            if slot is None or not self._leases[slot]:
                break
            needed, parent = needed - 1, slot
        if self.size - len(self._idle) + self._reserved + needed > self.capacity:
            return None
        self._reserved += max_length
        lease = Lease(root, np.empty(max_length, np.int64))
        self.extend(lease, tokens)
        return lease

    def extend(self, lease: Lease, tokens: Sequence[int]) -> None:
        """Extends the lease to cover `tokens`, which is the whole sequence so far."""
        parent = int(lease.path[-1]) if lease.length else lease.root
        for token in tokens[lease.length :]:
            slot = self._slots.get((parent, token))
            if slot is None:
                slot = self._add((parent, token))
            self._idle.pop(slot, None)
            self._leases[slot] += 1
            self._reserved -= 1
            lease.slots[lease.length] = parent = slot
            lease.length += 1

    def release(self, lease: Lease) -> None:
        self._reserved -= len(lease.slots) - lease.length
        for slot in reversed(lease.path.tolist()):  # leaves first, so that no node is evicted before its children
            self._leases[slot] -= 1
            if not self._leases[slot]:
                self._idle[slot] = None

    def _add(self, edge: _Edge) -> int:
        if self.size < self.capacity:
            slot = self.size
            self._edges.append(edge)
            self._leases.append(0)
        else:
            slot, _ = self._idle.popitem(last=False)
            del self._slots[self._edges[slot]]
            self.filled.discard(slot)
            self._edges[slot] = edge
        self._slots[edge] = slot
        return slot
