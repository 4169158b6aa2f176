"""Gradient checkpointing for any layers. The switch in `transformers` needs training mode, which turns on dropout."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def checkpoint_layers(layers: Iterable[nn.Module], when: Callable[[], bool]) -> None:
    def recomputed(forward: Any, *args: Any, **kwargs: Any) -> Any:
        if not (torch.is_grad_enabled() and when()):
            return forward(*args, **kwargs)
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)

    for layer in layers:
        layer.forward = partial(recomputed, layer.forward)
