"""Image inputs: the tokens that a model's processor makes of an image, and the frozen encoder that embeds them."""

from collections import OrderedDict
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor, nn

from sapwood.core.errors import InputError
from sapwood.core.images import FIRST_IMAGE_ID, Image, ImageToken, image_tokens_in
from sapwood.core.records import Ints
from sapwood.engine.model.probe import agree


@dataclass(frozen=True, eq=False)
class ImageTokenizer:
    """Turns an image into prompt tokens. With a `size`, the image becomes one square tile of `size` by `size`."""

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
        """Pixels per token along one side. Only Idefics3 and SmolVLM can change resolution; the others give None."""
        is_resizable = self.config.model_type in ("idefics3", "smolvlm")
        return self.config.vision_config.patch_size * self.config.scale_factor if is_resizable else None

    def size_for(self, side: int) -> int | None:
        """The smallest `size` that covers `side` pixels, up to the model's maximum. None at a fixed resolution."""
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
        """The image's tokens, with any text tokens that the processor puts around them."""
        layout = _token_layout(self, image.size)
        own = iter(ImageToken.run(image, self.size, layout.count(self.placeholder)))
        return [next(own) if token == self.placeholder else token for token in layout]


@lru_cache(maxsize=256)
def _token_layout(tokenizer: ImageTokenizer, shape: tuple[int, int]) -> list[int]:
    try:
        return tokenizer.process(PIL.Image.new("RGB", shape))["input_ids"][0].tolist()
    except ValueError as error:
        raise InputError(f"the model can't take an image of {shape[0]} by {shape[1]} pixels: {error}") from None


CACHE_BYTES = 500_000_000
_CUSTOM_POSITION_INPUTS = {"image_grid_thw", "token_type_ids"}
"""Processor outputs that show that a model gives image tokens custom positions or attention masks."""


class Vision:
    """The image encoder and its cache. Each image is encoded alone, so caching never changes its features."""

    def __init__(self, module: Any, tokenizer: ImageTokenizer) -> None:
        self._module, self._tokenizer = module, tokenizer
        self._features: OrderedDict[int, Tensor] = OrderedDict()
        """An LRU cache of features [tokens, hidden], keyed by the id of an image's first token."""
        self._bytes = 0
        self.images_encoded = 0

    def embed(self, tokens: Ints, images: Mapping[int, ImageToken]) -> Tensor:
        """Embeds tokens of any shape, as [*shape, hidden]. `images` must hold every image token among them."""
        is_image, device = tokens >= FIRST_IMAGE_ID, self._module.device
        embedded = self._module.get_input_embeddings()(torch.from_numpy(np.where(is_image, 0, tokens)).to(device))
        rows = [self._encoded(token)[token.place] for token in map(images.__getitem__, tokens[is_image].tolist())]
        return embedded.index_put((torch.from_numpy(is_image).to(device),), torch.stack(rows).to(embedded))

    @torch.no_grad()
    def _encoded(self, token: ImageToken) -> Tensor:
        if (key := token - token.place) not in self._features:
            inputs = self._inputs(replace(self._tokenizer, size=token.size), token.image.pixels())
            output = self._module.get_image_features(**inputs, return_dict=True).pooler_output
            self._features[key] = features = torch.cat([part.flatten(0, -2) for part in output])
            self._bytes, self.images_encoded = self._bytes + features.nbytes, self.images_encoded + 1
            while self._bytes > CACHE_BYTES and len(self._features) > 1:
                self._bytes -= self._features.popitem(last=False)[1].nbytes
        self._features.move_to_end(key)
        return self._features[key]

    def _inputs(self, tokenizer: ImageTokenizer, pixels: PIL.Image.Image) -> dict[str, Tensor]:
        given = {name: x.to(self._module.device) for name, x in tokenizer.process(pixels).items()}
        given["pixel_values"] = given["pixel_values"].to(self._module.dtype)
        return {name: x for name, x in given.items() if name not in ("input_ids", "attention_mask")}

    @torch.no_grad()
    def obstacle(self, decoder: nn.Module) -> str | None:
        """Compares `embed` with the model's own forward on a test image. Returns why images can't be used, or None."""
        tokenizer = replace(self._tokenizer, size=self._tokenizer.pixels_per_token)
        image = Image(np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8))
        try:
            tokens, inputs = [*tokenizer.tokens(image), 0], self._inputs(tokenizer, image.pixels())
            if _CUSTOM_POSITION_INPUTS & inputs.keys():
                return "it uses custom positions or attention masks for image tokens"
            plain = torch.tensor([[tokenizer.placeholder if token >= FIRST_IMAGE_ID else token for token in tokens]])
            expected = self._module.base_model(input_ids=plain.to(self._module.device), use_cache=False, **inputs)
            ours = decoder(inputs_embeds=self.embed(np.array([tokens]), image_tokens_in(tokens)), use_cache=False)
        except Exception as error:  # the model's own code may fail in any way
            return f"a trial with an image failed: {error}"
        self.images_encoded = 0
        is_same = agree(ours.last_hidden_state, expected.last_hidden_state, 0.1)
        return None if is_same else "a trial with an image gave other numbers than the model's own code"
