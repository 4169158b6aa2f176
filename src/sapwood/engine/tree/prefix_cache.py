"""Which cache slot holds which token: one prefix tree per weight version, within a fixed number of slots.

A request leases the nodes on its path, and reserves room for those that it will add.
Nodes that nobody leases stay for later turns until their slots are needed, least recently used first.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from sapwood.core.records import Ints

_Edge = tuple[Hashable, int]
"""A node's parent and its token. The parent is a slot or, for a first token, the weights' cache key."""


@dataclass(slots=True)
class Lease:
    last: Hashable
    """The slot of its last token or, while it has none, the root."""
    slots: Ints
    """Room for the request's longest path, of which the first `length` are in use."""
    reserved: int
    """The length that the cache has promised room for."""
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
        """The slots that leases have been promised and not yet taken."""

    @property
    def size(self) -> int:
        """How many slots have been used. They are numbered from 0."""
        return len(self._edges)

    @property
    def bound(self) -> int:
        """An upper bound on `size` once every current lease has taken all that it reserved."""
        return min(self.size + self._reserved, self.capacity)

    def lease(
        self, root: Hashable, tokens: Sequence[int], max_length: int, reserved: int | None = None
    ) -> Lease | None:
        """A lease on `tokens` with room to grow to `reserved`, by default `max_length`. None while there is no room."""
        needed = reserved = reserved or max_length
        parent = root
        for token in tokens:
            slot = self._slots.get((parent, token))
            if slot is None or not self._leases[slot]:
                break
            needed, parent = needed - 1, slot
        if not self._has_room(needed):
            return None
        self._reserved += reserved
        lease = Lease(root, np.empty(max_length, np.int64), reserved)
        self.extend(lease, tokens)
        return lease

    def reserve(self, lease: Lease, length: int) -> bool:
        """Raises the lease's reserved length. Returns False if there is no room."""
        if has_room := self._has_room(length - lease.reserved):
            self._reserved += length - lease.reserved
            lease.reserved = length
        return has_room

    def _has_room(self, slots: int) -> bool:
        return self.size - len(self._idle) + self._reserved + slots <= self.capacity

    def extend(self, lease: Lease, tokens: Sequence[int]) -> None:
        """Extends the lease to cover `tokens`, which is the whole sequence so far."""
        for token in tokens[lease.length :]:
            self.append(lease, token)

    def append(self, lease: Lease, token: int) -> int:
        """Extends the lease by one token, and returns its slot."""
        if (slot := self._slots.get(edge := (lease.last, token))) is None:
            slot = self._add(edge)
        else:
            self._idle.pop(slot, None)
        self._leases[slot] += 1
        self._reserved -= 1
        lease.slots[lease.length] = lease.last = slot
        lease.length += 1
        return slot

    def forks(self, slots: Sequence[int]) -> list[int]:
        """Those of a run of slots after which some lease, or what has been computed, goes another way or ends."""
        leases, filled = self._leases, self.filled
        return [a for a, b in pairwise(slots) if leases[a] > leases[b] or (a in filled and b not in filled)]

    def release(self, lease: Lease) -> None:
        self._reserved -= lease.reserved - lease.length
        for slot in reversed(lease.path.tolist()):  # leaves first, so that no node is evicted before its children
            self._leases[slot] -= 1
            if not self._leases[slot]:
                self._idle[slot] = None

    def _add(self, edge: _Edge) -> int:
        if (slot := len(self._edges)) < self.capacity:
            self._edges.append(edge)
            self._leases.append(0)
        else:
            slot, _ = self._idle.popitem(last=False)
            del self._slots[self._edges[slot]]
            self.filled.discard(slot)
            self._edges[slot] = edge
        self._slots[edge] = slot
        return slot
