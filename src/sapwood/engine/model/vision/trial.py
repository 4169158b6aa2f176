"""Checks on one image that Sapwood gives a decoder what the model's own code gives it, and learns its masks.

The decoder itself is not run, so the trial works under any back end, and is exact in half precision too.
"""

from collections.abc import Mapping
from copy import copy, deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.core.images import Image, image_tokens_in
from sapwood.core.records import Ints
from sapwood.engine.model.probe import agree
from sapwood.engine.model.vision.encoder import Vision
from sapwood.engine.model.vision.image_tokenizer import ImageTokenizer
from sapwood.engine.tree.image_layout import grid_positions, visible_keys

_TEXT = 3
"""How many text tokens go on each side of the image."""


class UnsupportedError(Exception):
    """Says how a model's handling of images differs from Sapwood's."""


class _DecoderCalledError(Exception):
    """Ends the model's forward pass, and carries the arguments of its decoder."""


def layer_windows(config: Any) -> dict[str, int | None]:
    """The sliding window of each kind of attention layer, by its name among a decoder's masks."""
    return {"full_attention": None, "sliding_attention": getattr(config, "sliding_window", None)}


@torch.no_grad()
def try_an_image(module: Any, decoder: Any, tokenizer: ImageTokenizer) -> tuple[bool, dict[str, int | None]]:
    """Returns `Multimodal.has_grids` and `Multimodal.bidirectional`, or raises if the model needs more than those."""
    tokenizer = replace(tokenizer, size=tokenizer.pixels_per_token or tokenizer.size)
    image = Image(np.random.default_rng(0).integers(256, size=(48, 80, 3), dtype=np.uint8))
    own = [*[0] * _TEXT, *tokenizer.tokens(image), *[0] * _TEXT]
    tokens, images = np.array(own), image_tokens_in(own)
    vision = Vision(module, decoder, tokenizer)  # its own, so that the test image is not cached
    inputs = vision.processed(image, tokenizer.size)
    inputs.pop("attention_mask", None)
    for name in {"input_ids", "token_type_ids", "mm_token_type_ids"} & inputs.keys():
        inputs[name] = nn.functional.pad(inputs[name], (_TEXT, _TEXT))
    theirs = _decoder_arguments(module.base_model, decoder, inputs)

    positions, masks = theirs.pop("position_ids", None), theirs.pop("attention_mask", None)
    found = np.arange(len(tokens)) if positions is None else positions.cpu().numpy().reshape(-1, len(tokens))[-3:]
    if (found != grid_positions(tokens, images)).any():
        raise UnsupportedError("it gives image tokens positions of an unknown kind")
    ours = vision.embed(tokens[None], images)
    for name in sorted(ours.keys() | theirs.keys()):
        if name not in ours or name not in theirs or not agree(_stacked(ours[name]), _stacked(theirs[name]), 0.02):
            raise UnsupportedError(f"in a trial with an image, its own code gave its language model another {name}")
    masks = masks if isinstance(masks, Mapping) else {"full_attention": masks}
    windows = layer_windows(decoder.config)
    kinds = [kind for kind, mask in masks.items() if _is_bidirectional(mask, tokens, windows.get(kind))]
    return any(token.grid for token in images.values()), {kind: windows[kind] for kind in kinds}


def _stacked(value: Tensor | list[Tensor]) -> Tensor:
    return value if isinstance(value, Tensor) else torch.stack(value)


def _is_bidirectional(mask: Tensor | None, tokens: Ints, window: int | None) -> bool:
    if mask is None or mask.ndim == 2:  # the decoder makes its own causal mask
        return False
    visible = (mask if mask.dtype == torch.bool else mask == 0)[0, 0].cpu().numpy()
    for is_bidirectional in False, True:
        if np.array_equal(visible, visible_keys(tokens, window, is_bidirectional)):
            return is_bidirectional
    raise UnsupportedError("it gives a prompt with images an attention mask of an unknown kind")


def _decoder_arguments(model: Any, decoder: nn.Module, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
    """The tensors that the model passes its decoder. It runs as a shallow copy, so that nothing shared is changed."""

    def stop(**arguments: object) -> None:
        raise _DecoderCalledError(arguments)

    def copied(module: Any) -> Any:
        if decoder not in module.modules():
            return module
        twin = copy(module)
        if module is decoder:
            twin.forward = stop
        else:
            vars(twin)["_modules"] = {name: child and copied(child) for name, child in vars(module)["_modules"].items()}
        return twin

    model = copied(model)
    model.config = deepcopy(model.config)
    model.config.get_text_config()._attn_implementation = "eager"  # so that masks are tensors
    try:
        model(**inputs, use_cache=False)
    except _DecoderCalledError as call:
        given = {name: x for name, x in call.args[0].items() if isinstance(x, Tensor | list | tuple | Mapping)}
        return {name: x for name, x in given.items() if name != "cache_position" and len(x)}
    raise UnsupportedError("it doesn't pass images through its language model")
