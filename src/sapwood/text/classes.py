"""Tasks' answers as classes: whether they are any, and the order in which balanced batches take them."""

from array import array
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sapwood.core.errors import InputError
from sapwood.core.records import derive_seed
from sapwood.core.values import as_text_or_json
from sapwood.rewards.matching import comparable

_NO_ANSWER = 0


def are_nearly_all_distinct(distinct: int, total: int) -> bool:
    """Whether answers look like free text. A handful are taken for classes, however few rows there are."""
    return distinct > 5 and distinct > 0.8 * total


def class_hash(answer: Any) -> int:
    """The same for answers that differ only in case or surrounding space, as with `exact_match`."""
    try:
        return _text_hash(answer if type(answer) is str else as_text_or_json(answer))
    except InputError:  # bytes that are not text
        return _NO_ANSWER


@lru_cache(maxsize=4096)
def _text_hash(text: str) -> int:
    return derive_seed("class", key) if (key := comparable(text)) else _NO_ANSWER


class BalancedOrder:
    """An endless order of the training tasks. In each round every class gives one task, from epochs of its own."""

    def __init__(self, class_hashes: "array[int]", training: Sequence[int]) -> None:
        """`class_hashes` has every task's, and `training` the indices of those to draw from."""
        indices = np.array(training, np.int64)
        hashes = np.array(class_hashes, np.uint64)[indices]
        classes, counts = np.unique(hashes, return_counts=True)
        total, cause = len(indices), None
        if classes[0] == _NO_ANSWER:
            cause = f"{counts[0]:,} of the {total:,} training tasks have no answer"
        elif len(classes) == 1:
            cause = "every training task has the same answer"
        elif are_nearly_all_distinct(len(classes), total):
            cause = f"the {total:,} training tasks have {len(classes):,} different answers"
        if cause:
            raise InputError(f"loop.balance_classes takes a task's answer for its class, and {cause}. Turn it off.")
        self._members = np.split(indices[np.argsort(hashes, kind="stable")], np.cumsum(counts)[:-1])

    def tasks_at(self, numbers: Iterable[int], seed: int) -> list[int]:
        """The task indices at these places in the order that `seed` gives."""

        @cache
        def shuffled(count: int, *key: int | str) -> NDArray[np.int64]:
            # RandomState's streams are the same in every version of NumPy, and a Generator's need not be.
            return np.random.RandomState(derive_seed(seed, *key) % 2**32).permutation(count)

        found = []
        for number in numbers:
            rounds, turn = divmod(number, len(self._members))
            members = self._members[label := int(shuffled(len(self._members), "round", rounds)[turn])]
            epoch, place = divmod(rounds, len(members))
            found.append(int(members[shuffled(len(members), "class", label, epoch)[place]]))
        return found
