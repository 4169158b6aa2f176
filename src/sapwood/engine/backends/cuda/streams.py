"""Lets independent parts of a CUDA graph run at once. A decoding step's products are too small to fill a card alone."""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cache

import torch
from torch import Tensor

_ours: set[torch.cuda.Stream] = set()


def is_capturing(x: Tensor) -> bool:
    """Outside a graph, forking streams would cost the host more than it saves the card."""
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def side_by_side(name: str, first: Callable[[], Tensor], others: Sequence[Callable[[], Tensor]]) -> list[Tensor]:
    """Runs `first` on the current stream, and each of the others on its own. Calls may nest, under other names."""
    main = torch.cuda.current_stream()
    owner = threading.get_ident(), name, main if main in _ours else None
    sides, results = [_stream(main.device, owner, number) for number in range(len(others))], []
    for side in sides:
        side.wait_stream(main)
    try:
        for side, work in zip(sides, others, strict=True):
            with torch.cuda.stream(side):
                results.append(work())
        return [first(), *results]
    finally:  # a capture can't end with a stream that hasn't joined it again
        for side in sides:
            main.wait_stream(side)


@cache
def _stream(device: torch.device, owner: Hashable, number: int) -> torch.cuda.Stream:
    """Two branches that shared a stream could reuse each other's memory too soon. Each keeps a cuBLAS workspace."""
    _ours.add(stream := torch.cuda.Stream(device, priority=-1))
    return stream
