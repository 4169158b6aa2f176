"""`OpenVlaModel`: OpenVLA's Llama as the engine's model, whose prompts carry embeddings that are already computed."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from sapwood.control.policies.openvla.checkpoint import Checkpoint
from sapwood.control.policies.openvla.towers import ImageEncoder
from sapwood.core.images import FIRST_IMAGE_ID, ImageToken, image_tokens_in
from sapwood.core.records import Ints
from sapwood.engine.model.base_model import Model
from sapwood.engine.tree.image_layout import image_spans
from sapwood.engine.tree.tensors import to_device

GIVEN = -1
"""In a span's layout, a position whose embedding is the next of its features."""


class SpanToken(ImageToken):
    """One position of a span. The engine shares a repeated span as it does an image."""

    layout: Ints
    """For each position of the span, a token id or `GIVEN`."""
    features: torch.Tensor
    """[given positions, hidden]"""


def span(digest: bytes, layout: Ints, features: torch.Tensor) -> list[int]:
    """Its prompt tokens. Spans with the same `digest` must be equal."""
    count = len(layout)
    first = FIRST_IMAGE_ID + int.from_bytes(digest, "big") % (FIRST_IMAGE_ID - count)
    tokens = list(map(SpanToken, range(first, first + count)))
    for place, token in enumerate(tokens):
        token.place, token.count, token.grid, token.layout, token.features = place, count, None, layout, features
    return [*tokens]


class OpenVlaModel(Model):
    def __init__(
        self, checkpoint: Checkpoint, is_bidirectional: bool, device: str, dtype: str, target: torch.device | None
    ) -> None:
        """If `is_bidirectional`, all positions of a span see one another."""
        self._checkpoint, self._target = checkpoint, target
        super().__init__(checkpoint.name, device=device, dtype=dtype, target_device=target)
        self.bidirectional = {"full_attention": None} if is_bidirectional else {}

    def _load(self, name: str, quantization: str | None) -> tuple[Any, Any]:
        return self._checkpoint.language_model(self.device, self.dtype), self._checkpoint.tokenizer()

    @cached_property
    def encoder(self) -> ImageEncoder:
        """Frozen, and never sharded, since each rank has its own number of distinct frames."""
        return self._checkpoint.encoder(self._target or self.device, self.dtype)

    def prompt_array(self, tokens: Sequence[int], what: str) -> tuple[Ints, dict[int, ImageToken]]:
        ids = np.array(tokens, np.int64)
        self.token_array(ids[ids < FIRST_IMAGE_ID], what)
        return ids, image_tokens_in(tokens)

    def inputs(self, tokens: Ints, images: Mapping[int, Any]) -> dict[str, Any]:
        """A pass may hold only a part of a span."""
        ids, given = tokens.flatten(), []
        for start, stop in image_spans(ids):
            first: SpanToken = images[int(ids[start])]
            ids[start:stop] = first.layout[first.place :][: stop - start]
            skipped = (first.layout[: first.place] == GIVEN).sum()
            given.append(first.features[skipped : skipped + (ids[start:stop] == GIVEN).sum()])
        if not given:
            return super().inputs(tokens, {})
        embedded = self.module.get_input_embeddings()(to_device(ids.clip(0), self.device))
        embedded.index_copy_(0, to_device(np.flatnonzero(ids == GIVEN), self.device), torch.cat(given))
        return {"inputs_embeds": embedded.view(*tokens.shape, -1)}
