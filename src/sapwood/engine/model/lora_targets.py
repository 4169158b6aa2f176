"""`LoraTargets`: the layers of a model that can take LoRA, and new adapters on them."""

import logging
import math
import re
from collections.abc import Collection, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from sapwood.engine.model.adapted_parameters import adapt_parameters, is_router
from sapwood.engine.model.linear import AdaptedLinear
from sapwood.engine.model.probe import Probe
from sapwood.engine.model.weights import Adapter, Lora, lora_names

log = logging.getLogger(__name__)

Routers = bool | Literal["linear"]
_MAMBA_TYPES = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}
"""On these, PEFT refuses to load an adapter that has `out_proj`."""


class LoraTargets:
    """Only layers that a forward of text calls are adapted, which leaves out any vision or audio tower."""

    def __init__(
        self, module: Any, linears: Mapping[str, AdaptedLinear], adapters: Mapping[str, Adapter], probe: Probe
    ) -> None:
        self._linears = linears
        wrappers = {x.module: x for x in adapt_parameters(module, linears, adapters)}
        mixtures = {name: x for name, x in module.named_modules() if name.endswith(".experts")}
        calls = probe.calls({*linears.values(), *wrappers, *mixtures.values()})
        self.wrappers = [wrapper for owner, wrapper in wrappers.items() if owner in calls]
        with torch.no_grad():
            for wrapper in self.wrappers:
                wrapper.try_low_rank(*calls[wrapper.module])
        self._head = [name for name, layer in linears.items() if layer is module.get_output_embeddings()]
        self._parameters = {layer: f"{x.name}.{name}" for x in self.wrappers for layer, name in x.layers.items()}
        names = [*(name for name, layer in linears.items() if layer in calls), *self._head]
        self.shapes = {name: (1, linears[name].in_features, linears[name].out_features) for name in names}
        """By layer, in the order that adapters list them: the number of experts, and each one's inputs and outputs."""
        self.shapes |= {layer: shape for wrapper in self.wrappers for layer, shape in wrapper.shapes.items()}
        self.routers = {name for name in self.shapes if is_router(name, module)}
        self.experts = self._parameters.keys() - self.routers
        is_mamba = module.config.model_type in _MAMBA_TYPES
        self._refused_by_peft = {name for name in self.shapes if is_mamba and name.endswith(".out_proj")}
        self.optional = self.experts | self.routers | self._refused_by_peft
        """The layers that are adapted if a checkpoint adapts them, whatever the settings. No plan shards these."""
        self._unadaptable = [name for name, x in mixtures.items() if x in calls and name not in self.experts]

    def select(self, attention: bool, mlp: bool, head: bool, experts: bool, routers: Routers) -> tuple[str, ...]:
        if mlp and experts and self._unadaptable:
            log.warning("The experts get no adapter: %s is stored in a form that can't take one.", self._unadaptable[0])
        parts = {"attention": attention, "mlp": mlp, "head": head}
        kept = self.routers & self._linears.keys() if routers == "linear" else self.routers if routers else set()
        skipped = (self.routers - kept) | (set() if experts else self.experts) | self._refused_by_peft
        return tuple(name for name in self.shapes if parts[self.part_of(name)] and name not in skipped)

    def part_of(self, layer: str) -> str:
        """In a block, any layer not named like attention counts as MLP."""
        return "head" if layer in self._head else "attention" if re.search("attn|attention", layer, re.I) else "mlp"

    def parameters_per_rank(self, layers: Collection[str]) -> int:
        return sum(count * (inputs + outputs) for count, inputs, outputs in map(self.shapes.__getitem__, layers))

    def lora(self, rank: int, alpha: float, layers: Collection[str]) -> Lora:
        ordered = tuple(name for name in self.shapes if name in layers)
        transposed = ordered[0] in self._linears and self._linears[ordered[0]].transposed
        return Lora(rank, alpha, ordered, transposed, tuple(x for x in self._parameters.items() if x[0] in layers))

    def tensor_shapes(self, lora: Lora) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        for layer in lora.layers:
            (count, inputs, outputs), (down, up) = self.shapes[layer], lora_names(layer)
            shapes |= {down: (count * lora.rank, inputs), up: (outputs, lora.rank * count)}
        return shapes

    def new_tensors(self, lora: Lora, seed: int) -> dict[str, Tensor]:
        """Initialised as in PEFT, so that the adapter changes nothing yet."""
        generator = torch.Generator().manual_seed(seed)
        tensors = {name: torch.zeros(shape) for name, shape in self.tensor_shapes(lora).items()}
        for down, _ in map(lora_names, lora.layers):
            bound = 1 / math.sqrt(tensors[down].shape[1])
            tensors[down].uniform_(-bound, bound, generator=generator)
        return tensors
