"""`Weights`: one version of the trained tensors (a LoRA adapter or every parameter), and their files."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from sapwood.core.errors import InputError
from sapwood.engine.model.shards import Shape, Shard, ShardedTensors
from sapwood.engine.model.tensor_files import open_tensors, write_tensors

PEFT_PREFIX = "base_model.model."
Adapter = tuple[Tensor, Tensor, float]
"""One layer's LoRA: A [rank, in], B [out, rank] and their scale."""


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    layers: tuple[str, ...]
    transposed: bool
    """Whether the base layers store their weights as [in, out]."""
    parameters: tuple[tuple[str, str], ...] = ()
    """Those of the layers that are not linear modules, such as fused experts, each with the parameter it adapts."""


@dataclass(frozen=True)
class ProbeScores:
    """The trainer's log-probs of a fixed text's tokens after the first."""

    tokens: tuple[int, ...]
    logprobs: tuple[float, ...]
    is_half_precision: bool
    is_quantised: bool


@dataclass(frozen=True)
class Weights:
    """Tensors to apply on top of a base model. With no tensors, this is the base model itself."""

    name: str
    version: int
    tensors: Mapping[str, Tensor]
    lora: Lora | None = None
    shards: Mapping[str, Shard] | None = None
    """If these are one rank's part of full weights, where each tensor belongs."""
    probe: ProbeScores | None = None
    """What a remote engine must reproduce once it has loaded these weights."""

    @property
    def key(self) -> tuple[str, int]:
        """The cache key. Weights with equal keys hold the same values."""
        return self.name, self.version

    @cached_property
    def adapters(self) -> dict[str, Adapter]:
        """By layer. It is cached, since the weights are put in place for every decoding step."""
        if not (lora := self.lora):
            return {}
        pairs = zip(lora.layers, map(lora_names, lora.layers), strict=True)
        return {layer: (self.tensors[down], self.tensors[up], lora.alpha / lora.rank) for layer, (down, up) in pairs}

    @cached_property
    def _dtypes(self) -> set[torch.dtype]:
        return {x.dtype for x in self.tensors.values()}

    def cast(self, dtype: torch.dtype) -> "Weights":
        """Gradients flow back to these tensors."""
        if self._dtypes <= {dtype}:
            return self
        if self.lora:  # hundreds of small tensors, each of which would be a kernel launch in both directions
            flat = torch.cat([x.flatten() for x in self.tensors.values()]).to(dtype)
            parts = zip(self.tensors.items(), flat.split([x.numel() for x in self.tensors.values()]), strict=True)
            return replace(self, tensors={name: part.view_as(x) for (name, x), part in parts})
        return replace(self, tensors={name: x.to(dtype) for name, x in self.tensors.items()})

    def renamed(self, rename: Callable[[str], str]) -> "Weights":
        if lora := self.lora:
            parameters = tuple((rename(layer), rename(name)) for layer, name in lora.parameters)
            lora = replace(lora, layers=tuple(map(rename, lora.layers)), parameters=parameters)
        return replace(self, tensors={rename(name): x for name, x in self.tensors.items()}, lora=lora)

    def frozen(self, dtype: torch.dtype) -> "Weights":
        return replace(self, tensors={name: x.detach().to(dtype, copy=True) for name, x in self.tensors.items()})


BASE = Weights("base", 0, {})


def lora_names(layer: str) -> tuple[str, str]:
    return f"{layer}.lora_A.weight", f"{layer}.lora_B.weight"


def _file_and_prefix(weights: Weights) -> tuple[str, str]:
    """The file's name, and the prefix of the tensors' names in it."""
    return ("adapter_model.safetensors", PEFT_PREFIX) if weights.lora else ("model.safetensors", "")


def write_weights(weights: Weights, folder: Path, base_model: str) -> None:
    """An adapter is written in PEFT's format."""
    file, prefix = _file_and_prefix(weights)
    write_tensors(folder / file, {prefix + name: x for name, x in weights.tensors.items()})
    if weights.lora:
        parameters = dict(weights.lora.parameters)
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_model,
            "r": weights.lora.rank,
            "lora_alpha": weights.lora.alpha,
            "target_modules": [layer for layer in weights.lora.layers if layer not in parameters],
            "fan_in_fan_out": weights.lora.transposed,
        }
        if parameters:
            config["target_parameters"] = list(parameters.values())
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")


def read_weights(folder: Path, like: Weights) -> ShardedTensors:
    """Opens saved tensors, and checks that they are of `like`'s kind: full, or an adapter with its `lora_alpha`."""
    file, prefix = _file_and_prefix(like)
    if not (folder / file).is_file():
        raise InputError(f"{folder} has no {file}. Was it saved with another lora_rank?")
    tensors = open_tensors([folder / file]).renamed(lambda name: name.removeprefix(prefix))
    if like.lora:
        alpha = json.loads((folder / "adapter_config.json").read_text())["lora_alpha"]
        if alpha != like.lora.alpha:
            raise InputError(f"{folder} was trained with lora_alpha {alpha:g}, not {like.lora.alpha:g}")
    return tensors


def require_shapes(folder: Path, found: Mapping[str, Shape], shapes: Mapping[str, Shape]) -> None:
    for name in sorted(found.keys() | shapes.keys()):
        if (saved := found.get(name, "absent")) != (wanted := shapes.get(name, "absent")):
            raise InputError(f"{folder} doesn't fit this model: {name} is {saved} there and {wanted} here")
