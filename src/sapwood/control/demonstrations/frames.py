"""Decodes a data set's images and videos into frames of the shape that the environment's camera has."""

import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sapwood.core.errors import InputError
from sapwood.system.extras import import_extra

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
"""Pillow's mode for each number of channels."""


def stacked(pictures: Iterable[Image.Image], count: int, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """[count, height, width, channels]. Each is resized as it arrives, so only one is ever held at its full size."""
    (height, width, channels), frames = shape, np.empty((count, *shape), np.uint8)
    for row, picture in zip(range(count), pictures, strict=True):
        is_shrunk = picture.width >= width and picture.height >= height
        method = Image.Resampling.BOX if is_shrunk else Image.Resampling.BILINEAR  # BOX is what env.pixels uses
        frames[row] = np.asarray(picture.convert(MODES[channels]).resize((width, height), method)).reshape(shape)
    return frames


def embedded_pictures(cells: Iterable[dict[str, bytes | None] | None], place: str) -> Iterator[Image.Image]:
    for step, cell in enumerate(cells):
        if not (content := cell and cell["bytes"]):
            raise InputError(f"{place} has no embedded image at step {step}")
        try:
            picture = Image.open(io.BytesIO(content))
            picture.load()
        except (OSError, SyntaxError, Image.DecompressionBombError):
            raise InputError(f"{place} has a damaged image at step {step}") from None
        if picture.mode.startswith(("I", "F")):  # converting would saturate it
            raise InputError(f"{place} has more than 8 bits a channel, as a depth map does, and a camera has 8")
        yield picture


def video_pictures(file: Path, seconds: Sequence[float], fps: float) -> Iterator[Image.Image]:
    """The frame at each of these rising times, to within half a frame."""
    av, tolerance = import_extra("av", "demonstrations"), 0.5 / fps
    try:
        # With the format left to be guessed, a playlist could make FFmpeg open other files and URLs.
        with file.open("rb") as source, av.open(source, format="mp4") as container:
            stream = container.streams.video[0]
            container.seek(int(max(seconds[0] - tolerance, 0) / stream.time_base), stream=stream)
            frames, frame = container.decode(stream), None
            for time in seconds:
                while frame is None or frame.time < time - tolerance:
                    if (frame := next(frames, None)) is None:
                        raise InputError(f"{file} ends before {time:.3f} s, where the data set has a step")
                if frame.time > time + tolerance:
                    raise InputError(f"{file} has no frame at {time:.3f} s, where the data set has a step")
                yield Image.fromarray(frame.to_ndarray(format="rgb24"))
    except (av.FFmpegError, OSError, IndexError) as error:
        raise InputError(f"can't decode {file} as an MP4 video: {error}") from None
