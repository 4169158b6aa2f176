"""`TokenSet`: a set of token ids, stored as a sorted list or as a bitmask, whichever is smaller."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sapwood.core.errors import InputError


@dataclass(frozen=True)
class TokenSet(Collection[int]):
    """The tokens that one position could choose from. A set may span most of a vocabulary, so it is packed."""

    _size: int
    _is_bitmask: bool
    _packed: bytes = field(repr=False)

    @classmethod
    def of(cls, tokens: Collection[int]) -> Self:
        if isinstance(tokens, cls):
            return tokens
        ids = tokens if isinstance(tokens, np.ndarray) else np.fromiter(tokens, np.int64)
        if len(ids) == 0 or ids.min() < 0:
            raise InputError("an allowed set needs at least one token id, and none below 0")
        if not (ids[1:] > ids[:-1]).all():  # a grammar's ids come sorted; `unique` takes 10 ms on a vocabulary
            ids = np.unique(ids)
        if len(ids) * 32 < ids[-1]:
            return cls(len(ids), False, ids.astype(np.int32).tobytes())
        return cls(len(ids), True, np.packbits(np.bincount(ids)).tobytes())

    @classmethod
    def of_bits(cls, bits: NDArray[np.uint8]) -> Self:
        """From a mask of token ids, as `np.packbits` packs it. A large set is never unpacked."""
        (places,) = (bits != 0).nonzero()  # on bools, this is several times as fast
        found, stop = bits[places], int(places[-1]) + 1 if len(places) else 0
        if (size := int(np.bitwise_count(found).sum())) and size * 32 >= 8 * stop:
            return cls(size, True, bits[:stop].tobytes())
        rows, columns = np.unpackbits(found).reshape(-1, 8).nonzero()
        ids = places[rows] * 8 + columns
        return cls(size, False, ids.astype(np.int32).tobytes()) if size and size * 32 < ids[-1] else cls.of(ids)

    def bits(self, width: int) -> NDArray[np.uint8]:
        """The packed mask of the ids below `width`, which all are."""
        if self._is_bitmask:
            return np.frombuffer(self._packed.ljust(-(-width // 8), b"\0"), np.uint8)
        mask = np.zeros(width, bool)
        mask[self.ids()] = True
        return np.packbits(mask)

    @property
    def largest(self) -> int:
        if self._is_bitmask:
            return 8 * len(self._packed) - (self._packed[-1] & -self._packed[-1]).bit_length()
        return int(np.frombuffer(self._packed, np.int32)[-1])

    def ids(self) -> NDArray[np.int64]:
        """The token ids, in ascending order."""
        if self._is_bitmask:
            return np.flatnonzero(np.unpackbits(np.frombuffer(self._packed, np.uint8)))
        return np.frombuffer(self._packed, np.int32).astype(np.int64)

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[int]:
        return iter(self.ids().tolist())

    def __contains__(self, token: object) -> bool:
        if self._is_bitmask and isinstance(token, int | np.integer):
            return bool(0 <= token < 8 * len(self._packed) and self._packed[token // 8] & 128 >> int(token) % 8)
        return token in self.ids()
