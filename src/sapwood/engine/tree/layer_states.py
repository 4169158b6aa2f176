"""Each layer's cached keys and values, which let a forward pass start below the root of a prefix tree."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from sapwood.engine.tree.prefix_cache import PrefixCache


class LayerStates(Protocol):
    """A layer that is recomputed in backward calls again with the same `layer`, and must get the same result."""

    def extend(self, layer: Hashable, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Stores this pass's keys and values [nodes, heads, dim]. Returns the full tensors that branches index."""


class KVCache:
    """The tensors behind a `PrefixCache`. They grow as they fill, so a large limit costs nothing until it is needed."""

    def __init__(self, capacity: int) -> None:
        self.index = PrefixCache(capacity)
        self.pools: dict[Hashable, Tensor] = {}
        """Each is [slots, ...]."""

    @property
    def nbytes(self) -> int:
        return sum(pool.nbytes for pool in self.pools.values())

    def write(self, name: Hashable, slots: Tensor, rows: Tensor) -> Tensor:
        if name not in self.pools:
            self.pools[name] = rows.new_empty(self.index.bound, *rows.shape[1:])
        return self.pools[name].index_copy_(0, slots, rows)

    def grow(self, before_moving: Callable[[], None] = lambda: None) -> None:
        """Makes room for every slot in use. `before_moving` frees whatever holds a pool's address."""
        for name in [name for name, pool in self.pools.items() if len(pool) < self.index.size]:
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

    def extend(self, layer: Hashable, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return self.cache.write((layer, "key"), self.slots, key), self.cache.write((layer, "value"), self.slots, value)
