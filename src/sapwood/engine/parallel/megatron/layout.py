"""Which models Megatron takes, which of their tensors each rank holds, and Megatron's names and layout for those."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sapwood.config.cluster import ClusterConfig
from sapwood.core.errors import InputError
from sapwood.core.records import Share
from sapwood.engine.model.pretrained import load_config
from sapwood.engine.model.shards import Shape, Shard
from sapwood.engine.parallel.layout import HEAD_NORMS, TensorSplit, part_along

FAMILY = ("llama", "qwen2", "qwen3")
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_LAYER: dict[str, tuple[tuple[str, ...], int | None]] = {
    "input_layernorm": (("input_layernorm",), None),
    "self_attention.linear_qkv": (_QKV, 0),
    "self_attention.q_layernorm": (("self_attn.q_norm",), None),
    "self_attention.k_layernorm": (("self_attn.k_norm",), None),
    "self_attention.linear_proj": (("self_attn.o_proj",), 1),
    "pre_mlp_layernorm": (("post_attention_layernorm",), None),
    "mlp.linear_fc1": (("mlp.gate_proj", "mlp.up_proj"), 0),
    "mlp.linear_fc2": (("mlp.down_proj",), 1),
}
"""Each module of Megatron's layer: the `transformers` modules that it joins, and the dimension that ranks split."""


def require_supported(name: str, cluster: ClusterConfig) -> None:
    """Reads only the model's config."""
    config = load_config(name)
    if obstacle := _obstacle(config):
        raise InputError(
            f"cluster.backend megatron can't take {name}: {obstacle}. Use the torch back end, with cluster.fsdp."
        )
    split = {"key-value heads": config.num_key_value_heads, "MLP units": config.intermediate_size}
    layouts = [
        ("tensor_parallel", cluster.tensor_parallel, split | {"vocabulary entries": config.vocab_size}),
        ("pipeline_parallel", cluster.pipeline_parallel, {"layers": config.num_hidden_layers}),
    ]
    for key, size, counts in layouts:
        for what, count in counts.items():
            if count % size:
                fitting = [str(x) for x in range(1, 17) if not any(each % x for each in counts.values())]
                raise InputError(
                    f"cluster.{key}={size} doesn't divide the {count} {what} of {name}, as Megatron needs. "
                    f"Values that fit: {', '.join(fitting)}."
                )


def _obstacle(config: Any) -> str | None:
    if config.model_type not in FAMILY:
        return f"it is a {config.model_type} model, and only dense {', '.join(FAMILY)} models are converted"
    if getattr(config, "quantization_config", None):
        return "its weights are quantised"
    if config.hidden_act != "silu":
        return f"its activation is {config.hidden_act}"
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        return "it has sliding-window layers"
    if getattr(config, "attention_bias", False) or getattr(config, "mlp_bias", False):
        return "it has biases beyond those of queries, keys and values"
    return None


@dataclass(frozen=True)
class Fused:
    """One of Megatron's parameters, as this rank's shards of `transformers`' tensors."""

    names: tuple[str, ...]
    groups: int = 1
    """The tensors' rows alternate in this many groups: queries, keys and values do so by key-value head."""

    def join(self, tensors: Mapping[str, Tensor]) -> Tensor:
        parts = [tensors[name].detach().unflatten(0, (self.groups, -1)) for name in self.names]
        return (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).flatten(0, 1)

    def split(self, joined: Tensor, like: Mapping[str, Tensor]) -> Sequence[Tensor]:
        """The inverse of `join`."""
        rows = [len(like[name]) // self.groups for name in self.names]
        return [part.flatten(0, 1) for part in joined.unflatten(0, (self.groups, -1)).split(rows, 1)]


@dataclass(frozen=True)
class Stage:
    """What one rank holds: some layers of the pipeline, and its part of each."""

    parameters: dict[str, Fused]
    """By their names in Megatron's `GPTModel`."""
    split: TensorSplit
    shards: dict[str, Shard]
    """Every tensor that the rank holds, by its name in `transformers`."""

    @classmethod
    def of(cls, config: Any, shapes: Mapping[str, Shape], tensor: Share, pipeline: Share) -> "Stage":
        stage = cls({}, TensorSplit(), {})

        def add(key: str, names: Sequence[str], dim: int | None, groups: int = 1) -> None:
            stage.parameters[key] = Fused(tuple(names), groups)
            for name in names:
                stage.shards[name] = whole = Shard.all_of(shapes[name])
                if dim is not None:
                    stage.shards[name] = stage.split.shards[name] = part_along(whole, dim, tensor)
                elif name.split(".")[-2] in HEAD_NORMS:
                    stage.split.partial.add(name)

        if pipeline.index == 0:
            add("embedding.word_embeddings.weight", [EMBEDDING], 0)
        for number, layer in enumerate(pipeline.of(range(config.num_hidden_layers))):
            for module, (sources, dim) in _LAYER.items():
                groups = config.num_key_value_heads // tensor.count if sources == _QKV else 1
                for kind in ("weight", "bias"):
                    if (names := [f"model.layers.{layer}.{x}.{kind}" for x in sources])[0] in shapes:
                        add(f"decoder.layers.{number}.{module}.{kind}", names, dim, groups)
        if pipeline.index == pipeline.count - 1:
            add("decoder.final_layernorm.weight", ["model.norm.weight"], None)
            add("output_layer.weight", [HEAD if HEAD in shapes else EMBEDDING], 0)
        return stage
