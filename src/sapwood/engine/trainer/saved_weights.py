"""Writes a trainer's checkpoint, and reads one to go on from, or weights to start from.

A checkpoint decides which experts and routers have an adapter, so it loads whatever the defaults were when it was made.
"""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from sapwood.config.peft_adapter import is_foreign_adapter
from sapwood.core.errors import InputError
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.fingerprint import fingerprint
from sapwood.engine.model.shards import ShardedTensors
from sapwood.engine.model.stored_model import StoredModel
from sapwood.engine.model.text_class import TextClass
from sapwood.engine.model.weights import BASE, Lora, Weights, lora_names, read_weights, require_shapes, write_weights
from sapwood.engine.parallel.plan import ParallelPlan
from sapwood.engine.trainer.peft_start import fitted, read_pairs
from sapwood.engine.trainer.trainer_state import Adam, TrainerState, read_state, write_fields, write_shards

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SavedWeights:
    tensors: ShardedTensors
    """Under the model's own names. Full weights from its text class have no tower."""
    lora: Lora | None
    state: TrainerState
    has_text_names: bool = False


def write_checkpoint(
    folder: Path, plan: ParallelPlan, weights: Weights, adam: Adam, value_head: Mapping[str, Tensor], text_names: bool
) -> None:
    """Every rank calls it. An adapter is small, so it is written whole under any plan."""
    model = plan.model
    if plan.is_sharded and not weights.lora:
        write_shards(folder, plan, weights.version, {"weights": weights.tensors, "value_head": value_head}, adam)
        return
    weights = plan.gathered(weights)
    if plan.is_sharded:
        write_shards(folder, plan, weights.version, {"value_head": value_head}, adam)
    if not plan.is_main:
        return
    folder.mkdir(parents=True, exist_ok=True)
    if text_names:
        weights = weights.renamed(rename := model.text_class.text_name)
        adam = {rename(name): own for name, own in adam.items()}
    write_weights(weights, folder, model.name)
    if not weights.lora:
        model.module.config.save_pretrained(folder)
    if not plan.is_sharded:
        fields = {"base": model.fingerprint, "version": weights.version, "adam": adam, "value_head": value_head}
        write_fields(fields, folder)


def read_checkpoint(folder: Path, model: Model, like: Weights) -> SavedWeights:
    base = f"{model.name} ({model.quantization})" if model.quantization else model.name
    saved = open_checkpoint(folder, model.fingerprint, base, model.text_class, like)
    shapes, targets = model.shapes, model.lora_targets
    if saved.has_text_names:
        shapes = {name: shape for name, shape in shapes.items() if model.text_class.has(name)}
    if lora := like.lora:
        adapted = {x for x in targets.optional if lora_names(x)[0] in saved.tensors}
        lora = targets.lora(lora.rank, lora.alpha, (adapted | (set(lora.layers) - targets.optional)) or lora.layers)
        shapes = targets.tensor_shapes(lora)
    require_shapes(folder, saved.tensors.shapes, shapes)
    return replace(saved, lora=lora, has_text_names=saved.has_text_names and bool(lora))


def open_checkpoint(folder: Path, base: str, base_name: str, text: TextClass, like: Weights) -> SavedWeights:
    """`base` is the fingerprint that it must have."""
    state = read_state(folder, base, base_name)
    tensors = state.weights if state.weights and not like.lora else read_weights(folder, like)
    if not text.is_source_of(tensors):
        return SavedWeights(tensors, like.lora, state)
    if text.is_source_of(state.steps):
        steps = {text.whole_name(name): step for name, step in state.steps.items()}
        state = replace(state, steps=steps, moments={k: x.renamed(text.whole_name) for k, x in state.moments.items()})
    return SavedWeights(tensors.renamed(text.whole_name), like.lora, state, has_text_names=True)


def open_full_weights(folder: Path, stored: StoredModel, base_name: str) -> Weights:
    """A checkpoint's full weights, checked against its base model's files. Neither is loaded."""
    text, names = TextClass.of(stored.module), (name for name, _ in stored.module.named_parameters())
    base = fingerprint({name: stored.first_values(name) for name in names}, text)
    saved = open_checkpoint(folder, base, base_name, text, BASE)
    return Weights(folder.name, saved.state.version, saved.tensors)


def read_start(folder: Path, model: Model, like: Weights, seed: int) -> SavedWeights:
    """The layers of `like` that the start lacks are initialised from `seed`, and so add nothing yet."""
    if is_foreign_adapter(folder):
        if not like.lora:
            raise InputError(f"{folder} is an adapter, so lora_rank can't be 0. To train all weights, merge it first.")
        pairs = read_pairs(folder, model)
        lora = _with_optional_layers(like.lora, pairs, model, folder)
        tensors = fitted(pairs, model.lora_targets, lora, seed, folder)
        return SavedWeights(ShardedTensors.of(tensors), lora, TrainerState(model.fingerprint))
    saved = read_checkpoint(folder, model, like)
    state = saved.state.without_optimizer()
    if not (like.lora and saved.lora) or saved.lora == like.lora:
        return replace(saved, state=state)
    lora = _with_optional_layers(like.lora, saved.lora.layers, model, folder)
    return SavedWeights(ShardedTensors.of({**model.lora_targets.new_tensors(lora, seed), **saved.tensors}), lora, state)


def _with_optional_layers(lora: Lora, saved: Collection[str], model: Model, folder: Path) -> Lora:
    """Adds the optional layers that a start has trained, since without them it would compute something else."""
    targets, missing = model.lora_targets, set(saved) - set(lora.layers)
    added = (missing & targets.optional) | (targets.experts if missing & targets.experts else set())
    if added:
        log.warning(
            "%s adapts layers that the settings leave out, such as %s. They go on training.", folder, min(added)
        )
    return targets.lora(lora.rank, lora.alpha, added | set(lora.layers))
