"""Which part of each parameter a rank holds. The plans shard by these rules, and `sapwood check` counts by them."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from torch import nn

from sapwood.core.errors import InputError
from sapwood.core.records import Share
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.linear import AdaptedLinear
from sapwood.engine.model.shards import Shape, Shard
from sapwood.engine.model.weights import lora_names

HEAD_NORMS = ("q_norm", "k_norm")


def part_along(shard: Shard, dim: int, share: Share, units: int | None = None) -> Shard:
    """A unit, such as an attention head, is never split, so the parts may differ in size."""
    size = shard.shape[dim]
    own = share.of(range(units or size))
    return shard.narrow(dim, own.start * size // (units or size), own.stop * size // (units or size))


def fsdp_part(shard: Shard, share: Share) -> Shard:
    """FSDP cuts by rows. The last ranks' parts may be short, or empty."""
    rows = math.ceil(shard.shape[0] / share.count)
    return shard.narrow(0, *(min(rows * index, shard.shape[0]) for index in (share.index, share.index + 1)))


@dataclass
class TensorSplit:
    """One rank's part under tensor parallelism."""

    shards: dict[str, Shard] = field(default_factory=dict)
    partial: set[str] = field(default_factory=set)
    """Replicated tensors inside a split block. Each rank has only a partial sum of their gradient."""
    by_column: dict[str, bool] = field(default_factory=dict)
    """For each linear layer that is split, whether its outputs are, and not its inputs."""
    has_vocabulary: bool = False
    """Whether the embeddings and the LM head are split, by token."""

    @classmethod
    def of(cls, model: Model, shapes: Mapping[str, Shape], share: Share) -> "TensorSplit":
        """Follows `transformers`' plan. `shapes` are those of the model's parameters and of any adapter's."""
        split = cls()
        if share.count == 1:
            return split
        if not (blocks := list(_blocks(model))):
            raise InputError(f"{model.name} has no layers that tensor parallelism can shard. Use cluster.fsdp.")
        heads = getattr(model.module.config.get_text_config(), "num_key_value_heads", None)
        for prefix, block, styles in blocks:
            units = heads if hasattr(block, "head_dim") else None
            if units and units < share.count:
                raise InputError(f"cluster.tensor_parallel can't exceed the {units} key-value heads of {model.name}")
            for name, style in styles.items():
                layer, by_column = f"{prefix}.{name}", style == "colwise"
                down, up = lora_names(layer)
                for key in (f"{layer}.weight", f"{layer}.bias", up) if by_column else (f"{layer}.weight", down):
                    if key in shapes:
                        split.shards[key] = part_along(Shard.all_of(shapes[key]), int(not by_column), share, units)
                split.by_column[layer] = by_column
                split.partial.add(down if by_column else up)
            split.partial |= {f"{prefix}.{key}" for key, _ in block.named_parameters() if key.startswith(HEAD_NORMS)}
        if _has_divisible_vocabulary(model, share.count):
            split.add_vocabulary(model, shapes, share)
        return split

    def add_vocabulary(self, model: Model, shapes: Mapping[str, Shape], share: Share) -> None:
        modules = {module: name for name, module in model.module.named_modules()}
        embedding, head = modules[model.decoder.get_input_embeddings()], modules[model.head]
        down, up = lora_names(head)
        for key in {f"{embedding}.weight", f"{head}.weight", f"{head}.bias", up} & shapes.keys():
            self.shards[key] = part_along(Shard.all_of(shapes[key]), 0, share)
        self.partial.add(down)
        self.has_vocabulary = True


def _has_divisible_vocabulary(model: Model, count: int) -> bool:
    embedding = model.decoder.get_input_embeddings()
    is_plain = isinstance(embedding, nn.Embedding) and len([*embedding.parameters()]) == 1
    return is_plain and embedding.num_embeddings == model.vocab_size and model.vocab_size % count == 0


def _blocks(model: Model) -> Iterator[tuple[str, nn.Module, dict[str, str]]]:
    """The blocks to shard, from `transformers`' `base_model_tp_plan`. One with other parameters stays replicated."""
    plan = getattr(model.module.config.get_text_config(), "base_model_tp_plan", None) or {}
    root = next(name for name, module in model.module.named_modules() if module is model.decoder)
    for prefix, block in model.decoder.named_modules():
        pattern = re.sub(r"\b\d+\b", "*", prefix)
        layers = (name for name, child in block.named_children() if isinstance(child, AdaptedLinear))
        styles = {name: plan.get(f"{pattern}.{name}", "") for name in layers}
        others = {name.partition(".")[0] for name, _ in block.named_parameters()} - {*styles, *HEAD_NORMS}
        if set(styles.values()) == {"colwise", "rowwise"} and not others:
            yield f"{root}.{prefix}", block, styles
