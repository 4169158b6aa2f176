"""Where an image's tokens are in a sequence, and the positions and attention that some models give them."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from sapwood.core.images import FIRST_IMAGE_ID, ImageToken
from sapwood.core.records import Ints


def image_spans(tokens: Ints) -> list[tuple[int, int]]:
    """The start and stop of each unbroken run of one image's tokens, which have consecutive ids."""
    at = np.flatnonzero(tokens >= FIRST_IMAGE_ID)
    breaks = np.flatnonzero((np.diff(at) != 1) | (np.diff(tokens[at]) != 1)) + 1
    return [(int(run[0]), int(run[-1]) + 1) for run in np.split(at, breaks) if len(run)]


def tokens_ahead(tokens: Ints) -> Ints:
    """For each token, how many of its own image's follow it. Gemma's image tokens attend to those too."""
    ahead = np.zeros_like(tokens)
    for start, stop in image_spans(tokens):
        ahead[start:stop] = np.arange(stop - start)[::-1]
    return ahead


def visible_keys(tokens: Ints, window: int | None, is_bidirectional: bool) -> NDArray[np.bool_]:
    """The mask [queries, keys] of one sequence: causal, or else also bidirectional within each image."""
    depths = np.arange(len(tokens))
    visible = depths <= (depths + tokens_ahead(tokens) * is_bidirectional)[:, None]
    return visible if window is None else visible & (depths > depths[:, None] - window)


def grid_positions(tokens: Ints, images: Mapping[int, ImageToken]) -> Ints:
    """M-RoPE's positions [3, tokens] for a sequence from its start: time, row and column. For text they are equal.

    An image takes up only as many positions as its longer side has tokens.
    """
    steps, offsets = np.ones_like(tokens), np.zeros((3, len(tokens)), np.int64)
    for start, stop in image_spans(tokens):
        if grid := images[int(tokens[start])].grid:
            offsets[1:, start:stop] = np.divmod(np.arange(stop - start), grid[1])
            steps[start : stop - 1], steps[stop - 1] = 0, max(grid)
    return offsets + steps.cumsum() - steps


def position_lag(tokens: Sequence[int], images: Mapping[int, ImageToken]) -> int:
    """How far the position of any text after these tokens is below its depth."""
    if not images:
        return 0
    return len(tokens) - int(grid_positions(np.array([*tokens, 0]), images)[0, -1])
