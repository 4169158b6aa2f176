"""`Image`: a picture in a chat, and the tokens that stand for it in a prompt."""

from __future__ import annotations

import base64
import binascii
import hashlib
import io
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from PIL import ImageOps

from sapwood.core.errors import InputError

MAX_BYTES = 20_000_000
MAX_PIXELS = 25_000_000
PLACE = "<image>"
"""Marks where in a message's text an image goes."""
FIRST_IMAGE_ID = 2**62
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")


class Image:
    """Made from a path, a file's bytes, a data URL, a Pillow image or a uint8 array. No URL is ever fetched."""

    def __init__(self, source: Any) -> None:
        self.content = _content_of(source)
        if len(self.content) > MAX_BYTES and isinstance(source, str | bytes | Path):
            raise InputError(f"an image file may have {MAX_BYTES / 1e6:g} MB, and this one has more")
        with self._opened() as picture:
            width, height = picture.size
        if width * height > MAX_PIXELS:
            raise InputError(f"an image may have {MAX_PIXELS:,} pixels, and this is {width} by {height}")
        self.size = self.pixels().size
        """Width and height after EXIF rotation. Decoding now finds a corrupt file while its source can be named."""
        self.digest = hashlib.sha256(self.content).hexdigest()

    @contextmanager
    def _opened(self) -> Iterator[PIL.Image.Image]:
        try:
            with warnings.catch_warnings(action="ignore"):  # Pillow warns of large images; our limit is lower
                yield PIL.Image.open(io.BytesIO(self.content), formats=_FORMATS)
        except PIL.UnidentifiedImageError:
            raise InputError(f"this is not an image in one of the formats {', '.join(_FORMATS)}") from None
        except Exception as error:  # each decoder raises its own exception types
            raise InputError(f"the image can't be read: {error}") from None

    def pixels(self) -> PIL.Image.Image:
        """In RGB, as a viewer shows it: turned upright, with any transparency over white."""
        with self._opened() as stored:
            picture = ImageOps.exif_transpose(stored)
            if picture.mode.startswith("I"):  # Pillow would clip 16 bits to 8
                picture = PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            if picture.has_transparency_data:
                white = PIL.Image.new("RGBA", picture.size, "white")
                picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
            return picture.convert("RGB")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Image) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"[image {self.size[0]}x{self.size[1]} {self.digest[:16]}]"


def _content_of(source: Any) -> bytes:
    if isinstance(source, bytes):
        return source
    if isinstance(source, str) and re.match(r"(?i)data:|[a-z]{2,10}://", source):
        return _data_of(source)
    if isinstance(source, str | Path):
        try:
            with open(source, "rb") as file:
                return file.read(MAX_BYTES + 1)
        except (OSError, ValueError) as error:
            raise InputError(f"can't read the image {source!s:.200}: {getattr(error, 'strerror', error)}") from None
    if isinstance(source, np.ndarray) and source.dtype == np.uint8 and source.shape[2:] in ((), (1,), (3,), (4,)):
        source = PIL.Image.fromarray(source[..., 0] if source.shape[2:] == (1,) else source)
    if not isinstance(source, PIL.Image.Image):
        raise InputError(f"an image is a path, bytes, a data URL, a Pillow image or a uint8 array, not {source!r:.60}")
    upright = ImageOps.exif_transpose(source)
    upright = upright if upright.mode in ("1", "L", "LA", "P", "RGBA", "I;16") else upright.convert("RGB")
    upright.save(written := io.BytesIO(), "PNG", compress_level=1)
    return written.getvalue()


def image_file(picture: Any) -> bytes | None:
    """The bytes of an `Image`'s file, or of a Pillow image as a PNG. None for anything else."""
    if isinstance(picture, Image):
        return picture.content
    return _content_of(picture) if isinstance(picture, PIL.Image.Image) else None


def from_data_url(url: str) -> Image:
    """Decodes a data URL. Use it for untrusted text, which must never be treated as a path."""
    return Image(_data_of(url))


def _data_of(url: str) -> bytes:
    if not (header := re.match(r"(?i)data:[^,]{0,100};base64,", url)):
        raise InputError("an image's URL must be data:image/...;base64,... Sapwood fetches no URL.")
    try:
        return base64.b64decode("".join(url[header.end() :].split()), validate=True)
    except (binascii.Error, ValueError):
        raise InputError("the image's data URL is not Base64") from None


class ImageToken(int):
    """One position of an image in a prompt. Its id is far above any vocabulary, and comes from the image's hash.

    So the prefix tree and the KV cache share a repeated image like any other prefix, and never confuse two images.
    """

    image: Image
    size: int | None
    """The resolution at which the image is encoded."""
    place: int
    count: int
    """How many tokens the image has."""
    grid: tuple[int, int] | None
    """Their rows and columns, for a model that gives them positions in a plane (M-RoPE)."""

    @classmethod
    def run(cls, image: Image, size: int | None, count: int, grid: tuple[int, int] | None) -> list[ImageToken]:
        digest = hashlib.sha256(f"{image.digest} {size}".encode()).digest()
        first = FIRST_IMAGE_ID + int.from_bytes(digest, "big") % (FIRST_IMAGE_ID - count)
        tokens = [cls(first + place) for place in range(count)]
        for place, token in enumerate(tokens):
            token.image, token.size, token.place, token.count, token.grid = image, size, place, count, grid
        return tokens


def image_tokens_in(tokens: Iterable[int]) -> dict[int, ImageToken]:
    """The image tokens by id, to look them up after conversion to an array has left only the ids."""
    return {int(token): token for token in tokens if isinstance(token, ImageToken)}
