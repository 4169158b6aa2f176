"""Gradient checkpointing: backward computes each layer again, in place of keeping its activations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer


def recompute_layers(module: nn.Module, when: Callable[[], bool]) -> bool:
    """Returns whether it has such layers. `transformers`' own switch needs training mode, which turns dropout on."""

    def recomputed(forward: Any, *args: Any, **kwargs: Any) -> Any:
        if not (torch.is_grad_enabled() and when()):
            return forward(*args, **kwargs)
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)

    layers = [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]
    for layer in layers:
        layer.forward = partial(recomputed, layer.forward)
    return bool(layers)
