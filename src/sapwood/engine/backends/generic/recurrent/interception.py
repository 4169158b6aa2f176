"""Makes a model's own recurrent layers follow the tree.

`transformers` has a registry for attention, and none for these. But each model's file does its mixing of tokens in
functions of the same few names, so those are wrapped. Outside a tree pass, a wrapper calls the original unchanged.
"""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from sapwood.engine.backends.generic.recurrent import convolution, gated_delta, mamba2
from sapwood.engine.backends.generic.recurrent.scan import Scan

TREE_VERSIONS: list[Callable[..., Any]] = [
    convolution.causal_conv1d_fn,
    gated_delta.torch_chunk_gated_delta_rule,
    mamba2.mamba2_chunk_scan,
]
"""Each is named as the function that it replaces. It takes the model's Python module, a `Scan`, and then the original's
arguments. It calls the original on batches of segments, and so uses whichever fast kernel is installed."""

_scan: ContextVar[Scan | None] = ContextVar("scan", default=None)


def use_tree_recurrences(decoder: nn.Module) -> bool:
    """Returns whether the model's code has any recurrence that the tree knows."""
    sources = {sys.modules[type(module).__module__] for module in decoder.modules()}
    found = [(source, version) for source in sources for version in TREE_VERSIONS if hasattr(source, version.__name__)]
    for source, version in found:
        if not hasattr(original := getattr(source, version.__name__), "follows_tree"):
            setattr(source, version.__name__, _wrapped(original, partial(version, source)))
    for layer in decoder.modules() if found else ():
        if isinstance(layer, GradientCheckpointingLayer):  # not every layer hands its keywords on to its mixer
            layer.forward = partial(_layer_forward, layer, layer.forward)
    return bool(found)


def _with_scan(scan: Scan | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = _scan.set(scan)
    try:
        return function(*args, **kwargs)
    finally:
        _scan.reset(token)


def _layer_forward(layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    tree_pass = kwargs.get("sapwood_pass")
    return _with_scan(tree_pass and partial(tree_pass.recur, layer), forward, *args, **kwargs)


def _wrapped(original: Callable[..., Any], tree_version: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        scan = _scan.get()
        return _with_scan(None, tree_version, scan, *args, **kwargs) if scan else original(*args, **kwargs)

    vars(wrapper)["follows_tree"] = True
    return wrapper
