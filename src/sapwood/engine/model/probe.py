"""`Probe`: runs a small test batch at load, to find out what the engine can do with any architecture."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# Ordinary text: on rare tokens, half precision alone can move a real model's hidden states by a third.
_TEXTS = (
    "It is a long way from the old house down to the sea and back",
    "It is not easy to find a good place to eat in this part of town",
    "The children played in the garden until it was time to go to bed",
)
_LENGTH = 12


def agree(ours: Tensor, theirs: Tensor, half_precision_tolerance: float) -> bool:
    """Tensors on the meta device have no values, and always agree."""
    tolerance = 1e-3 if theirs.dtype == torch.float32 else half_precision_tolerance
    return ours.is_meta or bool((ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm())


class Probe:
    """A small test batch, and the hidden states that the unmodified model gives it."""

    @torch.no_grad()
    def __init__(self, module: Any, decoder: nn.Module, tokenizer: Any) -> None:
        self._module, self._decoder = module, decoder
        ids = np.stack([np.resize(tokenizer.encode(text), _LENGTH) for text in _TEXTS])
        self.ids = ids % module.get_input_embeddings().num_embeddings
        self._tokens = torch.from_numpy(self.ids).to(module.device)
        self.hidden = decoder(input_ids=self._tokens, use_cache=False).last_hidden_state
        self._has_experts = any("expert" in name or "moe" in name for name, _ in decoder.named_modules())

    def agrees(self, ours: Tensor, theirs: Tensor) -> bool:
        """Compares hidden states [..., hidden] with those of the same tokens in `hidden`.

        In half precision, rounding alone can send a token to another expert. So about a tenth are excused: those that
        differ most, unless by more than a vector of the same length could.
        """
        if self._has_experts and theirs.dtype != torch.float32 and not ours.is_meta:
            ours, theirs = ours.flatten(0, -2), theirs.flatten(0, -2)
            errors = (ours.float() - theirs.float()).norm(dim=1)
            kept = errors.where(errors <= 2 * theirs.float().norm(dim=1), -1).argsort()[: len(ours) * 9 // 10]
            ours, theirs = ours[kept], theirs[kept]
        return agree(ours, theirs, half_precision_tolerance=0.1)

    @torch.no_grad()
    def calls(self, layers: Iterable[nn.Module]) -> dict[nn.Module, tuple[Sequence[Any], Mapping[str, Any], Any]]:
        """The arguments and result of each layer that a forward calls. Some models only read a layer's weight."""
        calls = {}

        def record(layer: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
            calls[layer] = args, kwargs, result.clone() if isinstance(result, Tensor) else result

        hooks = [layer.register_forward_hook(record, with_kwargs=True) for layer in layers]
        self._decoder(input_ids=self._tokens, use_cache=False)
        for hook in hooks:
            hook.remove()
        return calls

    @torch.no_grad()
    def reproduces_logits(self, logits: Callable[[Tensor], Tensor]) -> bool:
        """Whether applying `logits` to the decoder's hidden states reproduces the model's own logits."""
        expected = self._module(input_ids=self._tokens, use_cache=False).logits
        return agree(logits(self.hidden), expected.to(self._module.dtype), 0.02)
