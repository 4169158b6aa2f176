"""`Multimodal`: the part of a model that turns tokens and images into its decoder's inputs."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from threading import RLock
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sapwood.core.errors import InputError
from sapwood.core.images import FIRST_IMAGE_ID, ImageToken, image_tokens_in
from sapwood.core.records import Ints
from sapwood.engine.model.vision.encoder import Vision
from sapwood.engine.model.vision.image_tokenizer import ImageTokenizer
from sapwood.engine.model.vision.processor import load_image_processor
from sapwood.engine.model.vision.trial import UnsupportedError, layer_windows, try_an_image
from sapwood.engine.model.vocabulary import Vocabulary
from sapwood.engine.tree.image_layout import image_spans, visible_keys
from sapwood.engine.tree.tensors import to_device


class Multimodal(Vocabulary):
    module: Any
    decoder: Any
    device: torch.device
    dtype: torch.dtype
    is_vision_language: bool
    _lock: RLock
    _vision: Vision | None = None
    has_grids = False
    """Whether image tokens have M-RoPE's positions. Like `bidirectional`, it is set when `vision` is loaded."""
    bidirectional: Mapping[str, int | None] = {}
    """Each kind of layer in which an image's tokens all see one another, with its sliding window."""

    def _init_vision(self, size: int | None) -> None:
        self._image_size = size
        self.no_vision_reason = "" if self.is_vision_language else "it is not a vision-language model"
        if size and self.no_vision_reason:
            raise InputError(f"image_size would be ignored. {self._refusal(self.no_vision_reason)}")
        if size:
            self.image_tokenizer()

    @property
    def vision(self) -> Vision:
        """Loaded and checked at first use, so that text needs neither a processor's files nor its dependencies."""
        if self.no_vision_reason:
            raise self._refusal(self.no_vision_reason)
        if self._vision is None:
            with self._lock:  # another thread may be swapping weights
                self._vision = self._vision or self._load_vision()
        return self._vision

    @abstractmethod
    def in_trial(self) -> AbstractContextManager[None]: ...

    def _load_vision(self) -> Vision:
        config = self.module.config
        tokenizer = ImageTokenizer(load_image_processor(self.name, config), config, self._image_size)
        try:
            with self.in_trial():
                self.has_grids, self.bidirectional = try_an_image(self.module, self.decoder, tokenizer)
        except UnsupportedError as error:
            raise self._refusal(str(error)) from None
        except Exception as error:  # the model's own code may fail in any way
            raise self._refusal(f"a trial with an image failed: {error}") from error
        return Vision(self.module, self.decoder, tokenizer)

    def image_tokenizer(self, size: int | None = None) -> ImageTokenizer:
        return replace(self.vision.tokenizer, size=size) if size else self.vision.tokenizer

    def prompt_array(self, tokens: Sequence[int], what: str) -> tuple[Ints, dict[int, ImageToken]]:
        images = image_tokens_in(tokens) if isinstance(tokens, Sequence) else {}
        if not images:
            return self.token_array(tokens, what), images
        self.image_tokenizer()
        self.token_array([token for token in tokens if not isinstance(token, ImageToken)], what)
        ids = np.array(tokens, np.int64)
        for start, stop in image_spans(ids):
            self._check_image(images[int(ids[start])], stop - start, what)
        return ids, images

    def _check_image(self, first: ImageToken, length: int, what: str) -> None:
        if (self.has_grids or self.bidirectional) and length != first.count:
            raise InputError(f"{what} has {length} of the {first.count} tokens of {first.image}. Keep them together.")
        if (window := self.bidirectional.get("sliding_attention")) and length > window:
            raise InputError(
                f"{first.image} takes {length} tokens, and the model's sliding window holds {window}. Lower image_size."
            )

    def image_end(self, tokens: Sequence[int] | Ints, stop: int, images: Mapping[int, ImageToken]) -> int:
        """The least length from `stop` on at which `tokens` can be cut without changing what comes before the cut."""
        if not (self.bidirectional and stop and tokens[stop - 1] >= FIRST_IMAGE_ID):
            return stop
        last = images[int(tokens[stop - 1])]
        return stop + last.count - last.place - 1

    def inputs(self, tokens: Ints, images: Mapping[int, ImageToken]) -> dict[str, Any]:
        """The decoder's inputs for tokens [rows, length]: `input_ids`, or embeddings if there are images."""
        if images and tokens.max() >= FIRST_IMAGE_ID:
            return self.vision.embed(tokens, images)
        return {"input_ids": to_device(tokens, self.device)}

    def image_masks(self, tokens: Ints, is_real: NDArray[np.bool_] | None = None) -> dict[str, Tensor] | None:
        """The masks that the decoder's own attention needs for whole rows [rows, length], unless they are causal."""
        if not self.bidirectional or tokens.max() < FIRST_IMAGE_ID:
            return None
        masks = {}
        for kind, window in layer_windows(self.decoder.config).items():
            visible = np.stack([visible_keys(row, window, kind in self.bidirectional) for row in tokens])[:, None]
            hidden = to_device(~visible if is_real is None else ~(visible & is_real[:, None, None]), self.device)
            masks[kind] = torch.zeros_like(hidden, dtype=self.dtype).masked_fill_(hidden, torch.finfo(self.dtype).min)
        return masks
