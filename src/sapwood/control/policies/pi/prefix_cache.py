"""The keys and values of a prompt, and the attention that writes and reads them inside transformers' layers."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.gemma.modeling_gemma import apply_rotary_pos_emb

_NAME = "sapwood_pi"


class PrefixCache:
    """Each layer's keys and values, [rows, 1, tokens, head size]. Not a dataclass, which FSDP would copy."""

    def __init__(self) -> None:
        self.layers: list[tuple[Tensor, Tensor]] = []
        self.is_complete = False
        self._with_room: set[int] = set()

    def complete(self, index: Tensor | None) -> None:
        """Ends the VLM's pass. `index` [rows] gives each row its prompt's entries."""
        self.is_complete = True
        if index is not None:
            self.layers = [(for_rows(keys, index), for_rows(values, index)) for keys, values in self.layers]

    def update(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The expert's entries go first. Padding then comes last, where its length changes no sum's order."""
        if not self.is_complete:
            self.layers.append((keys, values))
            return keys, values
        all_keys, all_values = self.layers[layer]
        if layer in self._with_room:
            all_keys[:, :, : keys.shape[2]], all_values[:, :, : keys.shape[2]] = keys, values
            return all_keys, all_values
        joined = torch.cat([keys, all_keys], dim=2), torch.cat([values, all_values], dim=2)
        if not torch.is_grad_enabled():  # later denoising steps overwrite their part, and copy no prefix
            self.layers[layer] = joined
            self._with_room.add(layer)
        return joined


def for_rows(of_prompts: Tensor, index: Tensor | None) -> Tensor:
    if index is None:
        return of_prompts
    if len(of_prompts) == 1:
        return of_prompts.expand(len(index), *of_prompts.shape[1:])
    return of_prompts.index_select(0, index)


def _attend(
    module: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, *, prefix: PrefixCache, **_: Any
) -> tuple[Tensor, None]:
    """All heads share one key head, so they are laid end to end as one head's queries, and no key is repeated."""
    rows, heads, length, size = queries.shape
    keys, values = prefix.update(module.layer_idx, keys.to(values.dtype), values)  # type: ignore[arg-type]
    queries = queries.to(values.dtype).reshape(rows, 1, heads * length, size)
    mixed = nn.functional.scaled_dot_product_attention(queries, keys, values, mask)
    return mixed.reshape(rows, heads, length, size).transpose(1, 2), None


def use_prefix_attention(config: Any) -> None:
    AttentionInterface.register(_NAME, _attend)
    config._attn_implementation = _NAME


class KeyValueLayer(GradientCheckpointingLayer):  # type: ignore[misc]
    """The VLM's last layer. The expert reads only its keys and values, so the rest is neither loaded nor run."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.input_layernorm = layer.input_layernorm
        self.self_attn = nn.ModuleDict({"k_proj": layer.self_attn.k_proj, "v_proj": layer.self_attn.v_proj})

    def forward(self, hidden: Tensor, rotation: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        hidden = self.input_layernorm(hidden)
        keys, values = (self.self_attn[name](hidden)[:, None] for name in ("k_proj", "v_proj"))
        return apply_rotary_pos_emb(keys, keys, *rotation)[0].to(values.dtype), values
