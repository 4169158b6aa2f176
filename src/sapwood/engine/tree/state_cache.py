"""`StateCache`: the recurrent layers' states at a few of the KV cache's slots.

A state is as large as a thousand tokens' keys or more, so one is kept only where decoding may go on from it: at each
running request's last token, where prompts end or branch, and where a reply ended. From any other slot, the tokens
since the nearest earlier state are computed again.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from torch import Tensor


class StateCache:
    def __init__(self) -> None:
        self.pools: dict[Hashable, Tensor] = {}
        """Each is [rows, ...]. Row 0 belongs to no slot: it is for padding."""
        self.reset(0)

    def reset(self, capacity: int) -> None:
        self.capacity, self._size = capacity, 1
        self.rows: OrderedDict[int, int] = OrderedDict()
        """By slot, least recently used first. An entry counts only while its slot is filled."""
        self.mid_reply: set[int] = set()
        """Slots in the middle of a reply. Their states are dropped once decoding has moved on."""
        self._free = list(range(capacity, 0, -1))

    @contextmanager
    def assigning(
        self, sources: Sequence[int], computed: Collection[int], wanted: Sequence[int], in_use: Collection[int]
    ) -> Iterator[Mapping[int, int]]:
        """Gives a pass the rows of its `sources`, and rows for as many of the `wanted` slots as there is room for.

        A source's row may be given out again, so a layer must read before it writes. It goes first to the wanted slot
        in the same place, which in decoding is its child. No slot `in_use` is evicted.
        """
        found = {slot: self.rows[slot] for slot in sources}
        for slot in found:
            self.rows.move_to_end(slot)
        moved_on = (slot for slot in found if slot in self.mid_reply and slot not in in_use)
        self._drop([*moved_on, *(slot for slot in self.rows if slot in computed)])
        if (lacking := len(wanted) - len(self._free)) > 0:
            self._drop([slot for slot in self.rows if slot not in in_use][:lacking])
        wanted = list(dict.fromkeys(wanted))[: len(self._free)]
        spare, new = dict.fromkeys(self._free[len(self._free) - len(wanted) :]), dict[int, int]()
        for slot, source in zip(wanted, sources, strict=False):
            if found[source] in spare:
                del spare[new.setdefault(slot, found[source])]
        new = {slot: new[slot] if slot in new else spare.popitem()[0] for slot in wanted}
        self._size = max(self._size, 1 + max(new.values(), default=0))
        yield found | new
        del self._free[len(self._free) - len(new) :]  # not after a failed pass, which may have written half of a row
        self.rows.update(new)

    def _drop(self, slots: Sequence[int]) -> None:
        self._free += map(self.rows.pop, slots)
        self.mid_reply.difference_update(slots)

    def write(self, name: Hashable, rows: Tensor, states: Tensor) -> None:
        if name not in self.pools:
            self.pools[name] = states.new_zeros(self._size, *states.shape[1:])
        self.pools[name].index_copy_(0, rows, states)

    def grow(self, before_moving: Callable[[], None]) -> None:
        for name in [name for name, pool in self.pools.items() if len(pool) < self._size]:
            before_moving()
            old = self.pools[name]
            self.pools[name] = old.new_zeros(min(max(len(old) * 3 // 2, self._size), self.capacity + 1), *old.shape[1:])
            self.pools[name][: len(old)] = old
