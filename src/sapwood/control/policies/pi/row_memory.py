"""Estimates the activations of one row, from the model's sizes."""

import math
from collections.abc import Sequence
from typing import Any

_VALUES_PER_WIDTH = 12
"""For each unit of a layer's width, its two norms and residuals keep about this many values of 2 bytes."""


def row_bytes(
    config: Any, frames: Sequence[tuple[int, ...]], text_tokens: int, expert_tokens: int, vlm: str, itemsize: int
) -> tuple[int, int]:
    """The peaks of sampling and of training, for the longest prompt. `vlm` is how the VLM is trained."""
    text, vision, expert = config.vlm_config.text_config, config.vlm_config.vision_config, config.dit_config
    patches = len(frames) * (vision.image_size // vision.patch_size) ** 2
    prompt, depth = patches + text_tokens, text.num_hidden_layers

    def layer(sizes: Any, tokens: int, mlp_tensors: int) -> int:
        attention = 4 * getattr(sizes, "head_dim", 0) * sizes.num_attention_heads or 4 * sizes.hidden_size
        computed = itemsize * (mlp_tensors * sizes.intermediate_size + attention)
        return tokens * (computed + 2 * _VALUES_PER_WIDTH * sizes.hidden_size)

    pixels = 4 * sum(2 * math.prod(shape) + 9 * vision.image_size**2 for shape in frames)
    cache = 2 * itemsize * depth * (prompt + expert_tokens) * text.head_dim
    mask = itemsize * expert.num_attention_heads * expert_tokens * (prompt + expert_tokens)
    sampling = pixels + cache + max(layer(text, prompt, 3), layer(vision, patches, 2), cache + mask)
    saved = 2 * cache + depth * (layer(expert, expert_tokens, 4) + mask)
    if vlm == "frozen":
        return sampling, max(sampling, pixels + saved)
    saved += (depth - 1) * layer(text, prompt, 4)
    if vlm == "full":
        saved += vision.num_hidden_layers * layer(vision, patches, 2)
    return sampling, sampling + saved
