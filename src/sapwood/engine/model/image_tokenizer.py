"""`ImageTokenizer`: the tokens and pixel values that a model's own processor makes of an image."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import PIL.Image

from sapwood.core.errors import InputError
from sapwood.core.images import Image, ImageToken


@dataclass(frozen=True, eq=False)
class ImageTokenizer:
    """With a `size`, an image is read as one square tile of that many pixels a side."""

    processor: Any
    config: Any
    size: int | None = None

    def __post_init__(self) -> None:
        if self.size is None:
            return
        if not (step := self.pixels_per_token):
            raise InputError(f"a {self.config.model_type} model has a fixed resolution, so image_size must be null")
        most = self.config.vision_config.image_size
        if self.size % step or not step <= self.size <= most:
            raise InputError(f"image_size must be a multiple of {step} up to {most}, not {self.size}")

    @property
    def pixels_per_token(self) -> int | None:
        """Along a side. Only the Idefics3 family, SmolVLM among them, has one: the others can't change resolution."""
        is_resizable = self.config.model_type in ("idefics3", "smolvlm")
        return self.config.vision_config.patch_size * self.config.scale_factor if is_resizable else None

    def size_for(self, side: int) -> int | None:
        """The smallest that loses nothing of an image of this side, if the model has a choice."""
        step = self.pixels_per_token
        return step and min(-(-side // step) * step, self.config.vision_config.image_size)

    @property
    def placeholder(self) -> int:
        """The id that a chat template leaves where an image goes."""
        return self.config.image_token_id

    def process(self, pixels: PIL.Image.Image) -> Mapping[str, Any]:
        processor, options = self.processor, dict[str, Any]()
        if self.size and (step := self.pixels_per_token):
            edge = {"longest_edge": self.size}
            options = {"do_image_splitting": False, "size": edge, "max_image_size": edge}
            processor = copy(processor)  # some versions ignore `image_seq_len` as an argument
            processor.image_seq_len = (self.size // step) ** 2
        text = processor.tokenizer.convert_ids_to_tokens(self.placeholder)
        return processor(text=[text], images=[pixels], add_special_tokens=False, return_tensors="pt", **options)

    def tokens(self, image: Image) -> list[int]:
        """With whatever ordinary tokens the model wants around them."""
        frame = _frame(self, image.size)
        own = iter(ImageToken.run(image, self.size, frame.count(self.placeholder)))
        return [next(own) if token == self.placeholder else token for token in frame]


@lru_cache(maxsize=256)
def _frame(tokenizer: ImageTokenizer, shape: tuple[int, int]) -> list[int]:
    try:
        return tokenizer.process(PIL.Image.new("RGB", shape))["input_ids"][0].tolist()
    except ValueError as error:
        raise InputError(f"the model can't take an image of {shape[0]} by {shape[1]} pixels: {error}") from None
