"""Parts of tensors, and whole tensors put together from them. This is what lets any layout read what another wrote."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sapwood.core.errors import InputError

Shape = tuple[int, ...]
Index = tuple[slice, ...]


@dataclass(frozen=True)
class Shard:
    """The block of this `shape` that begins at `offset`, in a tensor whose shape is `whole`."""

    offset: Shape
    shape: Shape
    whole: Shape

    @classmethod
    def all_of(cls, shape: Sequence[int]) -> "Shard":
        return cls((0,) * len(shape), tuple(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def narrow(self, dim: int, start: int, stop: int) -> "Shard":
        """`start` and `stop` count from this shard's own first entry."""
        offset, shape = list(self.offset), list(self.shape)
        offset[dim], shape[dim] = offset[dim] + start, stop - start
        return replace(self, offset=tuple(offset), shape=tuple(shape))

    def overlap(self, other: "Shard") -> "Shard":
        shared = self
        for dim, (own, first, size) in enumerate(zip(self.offset, other.offset, other.shape, strict=True)):
            start = max(0, first - own)
            shared = shared.narrow(dim, start, max(start, min(self.shape[dim], first + size - own)))
        return shared

    def index_in(self, outer: "Shard") -> Index:
        sides = zip(self.offset, self.shape, outer.offset, strict=True)
        return tuple(slice(start - origin, start - origin + size) for start, size, origin in sides)

    def of(self, whole: Tensor) -> Tensor:
        return whole[self.index_in(self.all_of(self.whole))]


@dataclass(frozen=True)
class StoredShard:
    shard: Shard
    read: Callable[[Index], Tensor]
    """Gives some of the shard, in memory of its own."""


class ShardedTensors(Mapping[str, Tensor]):
    """Tensors that are kept elsewhere, whole or in shards. An access reads what it asks for, and keeps nothing."""

    def __init__(self, stored: Mapping[str, Sequence[StoredShard]]) -> None:
        self._stored = stored
        self.shapes = {name: parts[0].shard.whole for name, parts in stored.items()}

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "ShardedTensors":
        def whole(tensor: Tensor) -> StoredShard:
            return StoredShard(Shard.all_of(tensor.shape), lambda index: tensor[index].clone())

        return cls({name: [whole(tensor)] for name, tensor in tensors.items()})

    def renamed(self, rename: Callable[[str], str]) -> "ShardedTensors":
        return ShardedTensors({rename(name): parts for name, parts in self._stored.items()})

    def read(self, name: str, wanted: Shard | None = None) -> Tensor:
        parts, wanted = self._stored[name], wanted or Shard.all_of(self.shapes[name])
        overlaps = [(part, shared) for part in parts if (shared := part.shard.overlap(wanted)).numel]
        if sum(shared.numel for _, shared in overlaps) != wanted.numel:
            raise InputError(f"the saved shards of {name} don't make up the whole of it")
        result = None
        for part, shared in overlaps:
            values = part.read(shared.index_in(part.shard))
            if shared == wanted:
                return values
            result = values.new_empty(wanted.shape) if result is None else result
            result[shared.index_in(wanted)] = values
        return torch.empty(wanted.shape) if result is None else result

    def __getitem__(self, name: str) -> Tensor:
        return self.read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)
