"""Finds out, by trying, what the engine can do with an architecture that it has never seen."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.engine.backends import llama_forward as llama
from sapwood.engine.backends.generic.tree_forward import TREE_ATTENTION, tree_forward
from sapwood.engine.tree.prefix_tree import build_tree

# Ordinary text: on rare tokens, half precision alone can move a real model's hidden states by a third.
_TEXTS = (
    "It is a long way from the old house down to the sea and back",
    "It is not easy to find a good place to eat in this part of town",
    "The children played in the garden until it was time to go to bed",
)
_LENGTH = 12
_TREE_LAYERS = {"full_attention", "sliding_attention"}


def agree(ours: Tensor, theirs: Tensor, half_precision_tolerance: float) -> bool:
    tolerance = 1e-3 if theirs.dtype == torch.float32 else half_precision_tolerance
    return bool((ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm())


class Probe:
    def __init__(self, module: Any, decoder: nn.Module, tokenizer: Any) -> None:
        self._module, self._decoder = module, decoder
        ids = np.stack([np.resize(tokenizer.encode(text), _LENGTH) for text in _TEXTS])
        self._ids = ids % module.get_input_embeddings().num_embeddings
        self._tokens = torch.from_numpy(self._ids).to(module.device)

    @torch.no_grad()
    def _hidden(self) -> Tensor:
        return self._decoder(input_ids=self._tokens, use_cache=False).last_hidden_state

    def called_layers(self, layers: Mapping[str, nn.Module]) -> list[str]:
        """Some models read a layer's weight without calling it. An adapter there would be silently ignored."""
        called: set[nn.Module] = set()
        hooks = [layer.register_forward_pre_hook(lambda layer, _: called.add(layer)) for layer in layers.values()]
        self._hidden()
        for hook in hooks:
            hook.remove()
        return [name for name, layer in layers.items() if layer in called]

    @torch.no_grad()
    def reproduces_logits(self, logits: Callable[[Tensor], Tensor]) -> bool:
        """Whether `logits` of the decoder's hidden states is all that the model does to them."""
        expected = self._module(input_ids=self._tokens, use_cache=False).logits
        return agree(logits(self._hidden()), expected.to(self._module.dtype), 0.02)

    @torch.no_grad()
    def enable_tree_attention(self) -> str | None:
        """Switches the model to tree attention, or leaves it as it was and returns the reason."""
        module = self._module
        if others := set(getattr(module.config.get_text_config(), "layer_types", None) or ()) - _TREE_LAYERS:
            return f"it has {' and '.join(sorted(others))} layers"
        if getattr(module, "_is_stateful", False):
            return "it has recurrent layers"
        if not module.is_backend_compatible():
            return "its attention can't be replaced"

        self._expected = self._hidden()
        if hasattr(module.config, "vision_config") and self._decoder.config is not module.config:  # not the encoder's
            module = self._decoder
        original = module.config._attn_implementation
        module.set_attn_implementation(TREE_ATTENTION)
        try:
            if self._tree_agrees():
                return None
            reason = "a trial on a small tree gave other numbers than plain attention"
        except Exception as error:  # the model's own code met our attention, and may fail in any way
            reason = f"a trial on a small tree failed: {error}"
        module.set_attn_implementation(original)
        return reason

    @torch.no_grad()
    def enable_tuned_pass(self) -> bool:
        """After `enable_tree_attention`. A release of `transformers` may change the layers that this pass relies on."""
        if not llama.is_llama(self._decoder):
            return False
        llama.tune(self._decoder)
        with suppress(AttributeError, TypeError):
            if self._tree_agrees():
                return True
        llama.untune(self._decoder)
        return False

    def _tree_agrees(self) -> bool:
        tree = build_tree(list(self._ids))
        inputs = {"input_ids": torch.from_numpy(tree.tokens).to(self._module.device)[None]}
        hidden = tree_forward(self._decoder, inputs, tree.branches)
        return agree(hidden[torch.from_numpy(np.stack(tree.paths))], self._expected, 0.1)
