"""What each layer carries from a node to its descendants, which lets a forward pass start below a tree's root."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from sapwood.core.records import Ints
from sapwood.engine.tree.prefix_cache import PrefixCache
from sapwood.engine.tree.state_cache import StateCache
from sapwood.engine.tree.tensors import to_device


class KeyStates(Protocol):
    """A layer that is recomputed in backward calls again with the same `layer`, and must get the same result."""

    def extend(self, layer: Hashable, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Stores this pass's keys and values [nodes, heads, dim]. Returns the full tensors that branches index."""


class LayerStates(KeyStates, Protocol):
    """Keys and values for attention, and one state for each recurrence. `rows` are numbered as in branches' paths."""

    @property
    def ends(self) -> Ints:
        """The rows of this pass after which recurrent states are to be saved."""

    def load(self, layer: Hashable, rows: Ints) -> Tensor:
        """The recurrent states [rows, ...] after some ancestors."""

    def save(self, layer: Hashable, rows: Ints, states: Tensor, output: Tensor) -> Tensor:
        """Takes the states after some `ends`, once the layer has loaded all that it needs. Returns its `output`."""


class KVCache:
    """The tensors behind a `PrefixCache`. They grow as they fill, so a large limit costs nothing until it is needed."""

    def __init__(self) -> None:
        self.index, self.states = PrefixCache(0), StateCache()
        self.pools: dict[Hashable, Tensor] = {}
        """Each is [slots, ...]."""

    def reset(self, slots: int, states: int) -> None:
        """Empties the cache and sets its capacities. It keeps the memory that it has."""
        self.index = PrefixCache(slots)
        self.states.reset(states)

    @property
    def nbytes(self) -> int:
        return sum(pool.nbytes for pools in (self.pools, self.states.pools) for pool in pools.values())

    def write(self, name: Hashable, slots: Tensor, rows: Tensor) -> Tensor:
        if name not in self.pools:
            self.pools[name] = rows.new_empty(self.index.bound, *rows.shape[1:])
        return self.pools[name].index_copy_(0, slots, rows)

    def grow(self, before_moving: Callable[[], None]) -> None:
        """Makes room for every slot in use. `before_moving` frees whatever holds a pool's address."""
        self.states.grow(before_moving)
        used = self.index.size
        for name in [name for name, pool in self.pools.items() if len(pool) < used]:
            before_moving()
            old = self.pools[name]
            size = min(max(2 * len(old), self.index.bound), self.index.capacity)
            self.pools[name] = old.new_empty(size, *old.shape[1:])
            self.pools[name][: len(old)] = old


@dataclass(frozen=True)
class CachedStates:
    """The `LayerStates` of a forward pass whose nodes are written to these `slots` of a KV cache."""

    cache: KVCache
    slots: Tensor
    state_rows: Mapping[int, int]
    """By slot, the rows of the state cache that the pass reads and writes."""
    ends: Ints

    def extend(self, layer: Hashable, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return self.cache.write((layer, "key"), self.slots, key), self.cache.write((layer, "value"), self.slots, value)

    def load(self, layer: Hashable, rows: Ints) -> Tensor:
        return self.cache.states.pools[layer].index_select(0, self._state_rows(rows))

    def save(self, layer: Hashable, rows: Ints, states: Tensor, output: Tensor) -> Tensor:
        self.cache.states.write(layer, self._state_rows(rows), states)
        return output

    def _state_rows(self, slots: Ints) -> Tensor:
        return to_device(np.array([self.state_rows[slot] for slot in slots.tolist()]), self.slots.device)
