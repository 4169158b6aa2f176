"""`ModelOutline`: a model that is about to be sharded, and so must never be in memory whole.

It has the embeddings, the LM head and the first layer of each kind. Every other layer's matrices are one shared block
of zeros, so that the layer passes its input on. That is enough to probe the architecture and to try its back ends.
A parallel plan then replaces each parameter with this rank's shard, which it reads from the model's files.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from sapwood.engine.model.base_model import Model
from sapwood.engine.model.pretrained import load_tokenizer, ready_for_engine
from sapwood.engine.model.shards import Shard
from sapwood.engine.model.stored_model import StoredModel


class ModelOutline(Model):
    """Raises `NotSliceableError` if the model's files can't be read in parts."""

    def __init__(self, name: str, **options: Any) -> None:
        super().__init__(name, **options)
        wrappers = self.lora_targets.wrappers
        failed = {type(wrapper.module) for wrapper in wrappers if not wrapper.is_low_rank}
        for wrapper in wrappers:  # experts of zeros pass any trial
            wrapper.is_low_rank = type(wrapper.module) not in failed

    def _load(self, name: str, quantization: str | None) -> tuple[Any, Any]:
        self._stored = stored = StoredModel(name, self.dtype)
        module, skipped = stored.module, _matrices_of_repeated_layers(stored.module)
        zeros = {
            dtype: torch.zeros(max(x.numel() for x in skipped if x.dtype == dtype), dtype=dtype, device=self.device)
            for dtype in {x.dtype for x in skipped}
        }
        for key, empty in module.named_parameters():
            values = zeros[empty.dtype][: empty.numel()].view(empty.shape) if empty in skipped else stored.tensors[key]
            torch.utils.swap_tensors(empty, nn.Parameter(values.to(self.device, empty.dtype), False))
        for key, buffer in module.named_buffers():
            if key in stored.tensors:
                buffer.copy_(stored.tensors[key])
        return ready_for_engine(module.to(self.device)), load_tokenizer(name)

    def _first_values(self, name: str) -> Tensor:
        return self._stored.first_values(name)

    def read(self, name: str, shard: Shard) -> Tensor:
        return self._stored.tensors.read(name, shard).to(self.base.tensors[name].dtype)


def _matrices_of_repeated_layers(module: Any) -> set[Tensor]:
    """Vectors are left out, since a final norm with a weight of zero would make every trial agree."""
    types = getattr(module.config.get_text_config(), "layer_types", None) or ()
    kinds, repeated = set(), set()
    for name, layer in module.named_modules():
        if isinstance(layer, GradientCheckpointingLayer):
            stack, _, number = name.rpartition(".")
            own_type = types[int(number)] if number.isdecimal() and int(number) < len(types) else None
            kind = stack, own_type, tuple((key, x.shape) for key, x in layer.named_parameters())
            repeated |= {x for x in layer.parameters() if x.ndim > 1} if kind in kinds else set()
            kinds.add(kind)
    return repeated
