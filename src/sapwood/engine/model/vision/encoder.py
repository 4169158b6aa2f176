"""`Vision`: a model's frozen image encoder, and the decoder's inputs for tokens that include images."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood.core.errors import InputError
from sapwood.core.images import FIRST_IMAGE_ID, Image, ImageToken
from sapwood.core.records import Ints
from sapwood.engine.model.vision.image_tokenizer import ImageTokenizer
from sapwood.engine.tree.tensors import to_device

CACHE_BYTES = 500_000_000
_PER_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
"""A processor's outputs that describe the prompt. The others are the encoder's inputs."""


class Vision:
    """Each image is encoded alone, so caching never changes its features."""

    def __init__(self, module: Any, decoder: Any, tokenizer: ImageTokenizer) -> None:
        self._module, self._decoder, self.tokenizer = module, decoder, tokenizer
        self._features: OrderedDict[int, Tensor] = OrderedDict()
        """An LRU cache of `_encoded`, keyed by the id of an image's first token."""
        self._bytes = 0
        self.images_encoded = 0

    def embed(self, tokens: Ints, images: Mapping[int, ImageToken]) -> dict[str, Any]:
        """The decoder's inputs for tokens [rows, length]. `images` must hold every image token among them."""
        is_image, device, config = tokens >= FIRST_IMAGE_ID, self._module.device, self._decoder.config
        has_layer_inputs = bool(getattr(config, "hidden_size_per_layer_input", None))
        ids = to_device(np.where(is_image, config.pad_token_id if has_layer_inputs else 0, tokens), device)
        embedded, mask = self._module.get_input_embeddings()(ids), to_device(is_image, device)
        rows = [self._encoded(token)[token.place] for token in map(images.__getitem__, tokens[is_image].tolist())]
        features, *deepstack = torch.stack(rows).to(embedded).unbind(1)
        inputs: dict[str, Any] = {"inputs_embeds": embedded.index_put((mask,), features)}
        if deepstack:  # Qwen3-VL adds these to the outputs of its first layers
            inputs |= {"visual_pos_masks": mask, "deepstack_visual_embeds": deepstack}
        if has_layer_inputs:  # Gemma 4 embeds each token again for each layer, and an image's as padding
            inputs["per_layer_inputs"] = self._decoder.get_per_layer_inputs(ids, None)
        return inputs

    @torch.no_grad()
    def _encoded(self, token: ImageToken) -> Tensor:
        """[tokens, levels, hidden]: the embeddings of the token's image, and then any deepstack features."""
        if (key := token - token.place) not in self._features:
            inputs = self.processed(token.image, token.size)
            inputs = {name: x for name, x in inputs.items() if name not in _PER_TOKEN_INPUTS}
            output = self._module.base_model.get_image_features(**inputs, return_dict=True)
            levels = output.pooler_output, *(getattr(output, "deepstack_features", None) or ())
            features = torch.stack([_rows(level) for level in levels], 1)
            if len(features) != token.count:
                raise InputError(f"the tokens of {token.image} were made for another model")
            self._features[key] = features
            self._bytes, self.images_encoded = self._bytes + features.nbytes, self.images_encoded + 1
            while self._bytes > CACHE_BYTES and len(self._features) > 1:
                self._bytes -= self._features.popitem(last=False)[1].nbytes
        self._features.move_to_end(key)
        return self._features[key]

    def processed(self, image: Image, size: int | None) -> dict[str, Tensor]:
        """The processor's outputs for the image alone, as the model takes them."""
        outputs = replace(self.tokenizer, size=size).process(image.pixels())
        given = {name: x.to(self._module.device) for name, x in outputs.items()}
        return given | {"pixel_values": given["pixel_values"].to(self._module.dtype)}


def _rows(features: Tensor | list[Tensor] | tuple[Tensor, ...]) -> Tensor:
    """[tokens, hidden], from features that may come by image or by tile."""
    return torch.cat([part.flatten(0, -2) for part in ([features] if isinstance(features, Tensor) else features)])
