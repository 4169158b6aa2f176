"""A chat's images: where the template places them, and how their tokens get into the prompt."""

from collections.abc import Sequence
from typing import Any, Protocol

from sapwood.core.errors import InputError
from sapwood.core.images import PLACE, Image, ImageToken
from sapwood.core.records import Message


class ImageTokens(Protocol):
    @property
    def placeholder(self) -> int: ...

    def tokens(self, image: Image) -> list[int]: ...

    def seam(self, left: int, right: int) -> list[int]: ...


def images_of(messages: Sequence[Message]) -> list[Image]:
    images = [image for message in messages for image in message.get("images") or ()]
    if not all(isinstance(image, Image) for image in images):
        raise InputError("a message's `images` must be a list of sapwood.Image")
    return images


def without_images(messages: Sequence[Message]) -> list[Message]:
    return [{key: value for key, value in message.items() if key != "images"} for message in messages]


def as_parts(message: Message) -> Message:
    """Converts content to the parts that a vision-language template takes. With no markers, images come first."""
    text, count = str(message.get("content") or ""), len(message.get("images") or ())
    pieces = (text if PLACE in text else PLACE * count + text).split(PLACE) if count else [text]
    if len(pieces) != count + 1:
        raise InputError(f"a message has {count} images, and {len(pieces) - 1} {PLACE} marks in its text")
    parts: list[dict[str, Any]] = []
    for number, piece in enumerate(pieces):
        parts += [{"type": "image"}] * bool(number) + [{"type": "text", "text": piece}] * bool(piece or not count)
    return {key: value for key, value in message.items() if key != "images"} | {"content": parts}


def expanded(tokens: Sequence[int], images: Sequence[Image], reader: ImageTokens) -> list[int]:
    """Replaces each image placeholder that the template wrote with that image's tokens."""
    if (places := tokens.count(reader.placeholder)) != len(images):
        raise InputError(
            f"the chat has {len(images)} images, and its prompt has {places} places for one. Either a message spells "
            "out the model's image token, or the template shows no image in that role."
        )
    runs, whole, follows_image = map(reader.tokens, images), list[int](), False
    for token in tokens:
        first, *rest = next(runs) if (is_image := token == reader.placeholder) else [token]
        whole += reader.seam(whole.pop(), first) if whole and (is_image or follows_image) else [first]
        whole += rest
        follows_image = is_image
    return whole


def blanked(tokens: Sequence[int], placeholder: int) -> list[int]:
    """Replaces each image token with the placeholder id, so that a tokenizer can decode the result."""
    return [placeholder if isinstance(token, ImageToken) else token for token in tokens]


def filled(tokens: Sequence[int], placeholder: int, source: Sequence[int]) -> list[int]:
    """Undoes `blanked`: gives each placeholder id the token that it stands for in `source`."""
    own = (token for token in source if isinstance(token, ImageToken) or token == placeholder)  # Gemma 3 keeps its own
    return [next(own) if token == placeholder else token for token in tokens]
