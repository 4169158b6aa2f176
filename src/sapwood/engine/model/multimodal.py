"""`Multimodal`: the part of a model that turns tokens and images into its decoder's inputs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sapwood.core.errors import InputError
from sapwood.core.images import FIRST_IMAGE_ID, ImageToken
from sapwood.core.records import Ints
from sapwood.engine.model.pretrained import load_processor
from sapwood.engine.model.vision import ImageTokenizer, Vision
from sapwood.engine.model.vocabulary import Vocabulary
from sapwood.engine.tree.tensors import to_device


class Multimodal(Vocabulary):
    module: Any
    decoder: Any
    device: torch.device
    is_vision_language: bool

    def _init_vision(self, size: int | None) -> None:
        self.no_vision_reason = "it is not a vision-language model"
        if hasattr(self.module.config, "vision_config"):
            self.no_vision_reason = "it also loads as a plain language model, and is treated as text-only"
        if self.is_vision_language:
            try:
                processor = load_processor(self.name)
            except InputError as error:
                if size:
                    raise
                self.no_vision_reason = str(error)
                return
            images = ImageTokenizer(processor, self.module.config, size)
            self.tokenizer.chat_template = getattr(processor, "chat_template", None) or self.tokenizer.chat_template
            self.vision = Vision(self.module, images)
            self.no_vision_reason = self.vision.obstacle(self.decoder) or ""
            self.images = None if self.no_vision_reason else images
        if size and self.no_vision_reason:
            raise InputError(f"image_size would be ignored. {self.name} can't be given images: {self.no_vision_reason}")

    def inputs(self, tokens: Ints, images: Mapping[int, ImageToken]) -> dict[str, Tensor]:
        """The decoder's inputs for tokens [rows, length]: `input_ids`, or `inputs_embeds` if there are images."""
        if images and tokens.max() >= FIRST_IMAGE_ID:
            return {"inputs_embeds": self.vision.embed(tokens, images)}
        return {"input_ids": to_device(tokens, self.device)}
