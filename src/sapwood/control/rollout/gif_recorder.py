"""`Film`: an episode as a GIF of bounded size."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image

FRAME_SIZE = 256
MAX_FRAMES = 100


class Film:
    """When it is full it drops every other frame, and from then on takes half as many."""

    def __init__(self) -> None:
        self._frames: list[Image.Image] = []
        self._every = 1

    def wants(self, decision: int) -> bool:
        return decision % self._every == 0

    def add(self, frame: NDArray[np.uint8]) -> None:
        self._frames.append(Image.fromarray(frame))
        if len(self._frames) > MAX_FRAMES:
            self._frames, self._every = self._frames[::2], self._every * 2

    def gif(self) -> bytes:
        file = io.BytesIO()
        self._frames[0].save(file, "GIF", save_all=True, append_images=self._frames[1:], duration=60, loop=0)
        return file.getvalue()
