"""`ImageTokenizer`: the prompt tokens that a model's processor makes of an image, at a chosen resolution."""

import math
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import PIL.Image

from sapwood.core.errors import InputError
from sapwood.core.images import Image, ImageToken

_TILED = ("idefics3", "smolvlm")
_QWEN = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
_GEMMA_4 = ("gemma4", "gemma4_unified")
_GEMMA_4_BUDGETS = (70, 140, 280, 560, 1120)
"""The numbers of tokens for an image that Gemma 4's processor takes as a limit."""


@dataclass(frozen=True, eq=False)
class ImageTokenizer:
    """With a `size`, SmolVLM reads one square tile of that side. Qwen and Gemma 4 keep the shape, within that area."""

    processor: Any
    config: Any
    size: int | None = None

    def __post_init__(self) -> None:
        self._size_options()

    def _size_options(self) -> dict[str, Any]:
        """The processor's arguments for `size`."""
        if (size := self.size) is None:
            return {}
        family, pixels = self.config.model_type, self.processor.image_processor
        if step := self.pixels_per_token:
            most = self.config.vision_config.image_size
            if size % step or not step <= size <= most:
                raise InputError(f"image_size must be a multiple of {step} up to {most}, not {size}")
            edge = {"longest_edge": size}
            return {"do_image_splitting": False, "size": edge, "max_image_size": edge}
        if family in _QWEN:
            _require_at_least(pixels.patch_size * pixels.merge_size, size)
            return {"size": {"shortest_edge": min(pixels.size["shortest_edge"], size**2), "longest_edge": size**2}}
        if family in _GEMMA_4:
            area = (pixels.patch_size * pixels.pooling_kernel_size) ** 2
            _require_at_least(math.ceil(math.sqrt(_GEMMA_4_BUDGETS[0] * area)), size)
            return {"max_soft_tokens": max(count for count in _GEMMA_4_BUDGETS if count * area <= size**2)}
        raise InputError(f"a {family} model has a fixed resolution, so image_size must be null")

    @property
    def pixels_per_token(self) -> int | None:
        """Pixels per token along one side of a square tile. None for a model that doesn't read such tiles."""
        is_tiled = self.config.model_type in _TILED
        return self.config.vision_config.patch_size * self.config.scale_factor if is_tiled else None

    def size_for(self, side: int) -> int | None:
        """The smallest tile that covers `side` pixels, up to the model's maximum. None for a model without tiles."""
        step = self.pixels_per_token
        return step and min(-(-side // step) * step, self.config.vision_config.image_size)

    @cached_property
    def placeholder(self) -> int:
        """The id that a chat template leaves where an image goes."""
        is_opener = self.config.model_type == "gemma3"
        return self.config.boi_token_id if is_opener else self.config.image_token_id

    def process(self, pixels: PIL.Image.Image) -> Mapping[str, Any]:
        processor = self.processor
        if self.size and (step := self.pixels_per_token):
            processor = copy(processor)  # some versions ignore `image_seq_len` as an argument
            processor.image_seq_len = (self.size // step) ** 2
        text, options = processor.tokenizer.convert_ids_to_tokens(self.placeholder), self._size_options()
        return processor(text=[text], images=[pixels], add_special_tokens=False, return_tensors="pt", **options)

    def tokens(self, image: Image) -> list[int]:
        """The image's tokens, with any text tokens that the processor puts around them."""
        (layout, grid), slot = _layout(self, image.size), self.config.image_token_id
        own = iter(ImageToken.run(image, self.size, layout.count(slot), grid))
        return [next(own) if token == slot else token for token in layout]

    def seam(self, left: int, right: int) -> list[int]:
        """Two neighbours, one of them from `tokens`. A processor tokenizes whitespace on both sides as one run."""
        if isinstance(left, ImageToken) or isinstance(right, ImageToken):
            return [left, right]
        tokenizer = self.processor.tokenizer
        texts = [tokenizer.decode([token], clean_up_tokenization_spaces=False) for token in (left, right)]
        is_run = all(map(str.isspace, texts))
        return tokenizer.encode("".join(texts), add_special_tokens=False) if is_run else [left, right]


def _require_at_least(least: int, size: int) -> None:
    if size < least:
        raise InputError(f"image_size must be at least {least} for this model, not {size}")


@lru_cache(maxsize=1024)
def _layout(tokenizer: ImageTokenizer, shape: tuple[int, int]) -> tuple[list[int], tuple[int, int] | None]:
    """The processor's ids for an image of this width and height, and with M-RoPE its tokens' rows and columns."""
    try:
        inputs = tokenizer.process(PIL.Image.new("RGB", shape))
    except ValueError as error:
        raise InputError(f"the model can't take an image of {shape[0]} by {shape[1]} pixels: {error}") from None
    ids = inputs["input_ids"][0].tolist()
    if "image_grid_thw" not in inputs:
        return ids, None
    (_, height, width), merged = inputs["image_grid_thw"][0].tolist(), tokenizer.processor.image_processor.merge_size
    return ids, (height // merged, width // merged)
