"""Reaches into any torch module from outside: where its parameters are held, and recomputing its layers."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def parameter_owners(module: nn.Module) -> dict[str, tuple[Tensor, list[tuple[nn.Module, str]]]]:
    """Each parameter, with every (module, attribute) that holds it. A tied embedding has two."""
    places: dict[int, list[tuple[nn.Module, str]]] = {}
    for owner in module.modules():
        for attribute, parameter in owner.named_parameters(recurse=False):
            places.setdefault(id(parameter), []).append((owner, attribute))
    return {name: (parameter, places[id(parameter)]) for name, parameter in module.named_parameters()}


def checkpoint_layers(layers: Iterable[nn.Module], when: Callable[[], bool]) -> None:
    """Gradient checkpointing. The switch in `transformers` needs training mode, which turns on dropout."""

    def recomputed(forward: Any, *args: Any, **kwargs: Any) -> Any:
        if not (torch.is_grad_enabled() and when()):
            return forward(*args, **kwargs)
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)

    for layer in layers:
        layer.forward = partial(recomputed, layer.forward)
