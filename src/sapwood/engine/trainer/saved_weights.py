"""Reads saved weights for a trainer: a checkpoint to go on from, or weights to start from.

A checkpoint decides which experts and routers have an adapter, so it loads whatever the defaults were when it was made.
"""

import logging
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from sapwood.config.peft_adapter import is_foreign_adapter
from sapwood.core.errors import InputError
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.weights import Lora, Weights, lora_names, read_weights, require_shapes
from sapwood.engine.parallel.plan import ParallelPlan
from sapwood.engine.trainer.peft_start import fitted, read_pairs
from sapwood.engine.trainer.trainer_state import TrainerState, read_state

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SavedWeights:
    tensors: dict[str, Tensor]
    """Whole, and under the model's own names. Full weights from its text class have no tower."""
    lora: Lora | None
    state: TrainerState
    has_text_names: bool = False


def read_checkpoint(folder: Path, model: Model, like: Weights, plan: ParallelPlan) -> SavedWeights:
    base = f"{model.name} ({model.quantization})" if model.quantization else model.name
    state, tensors = read_state(folder, model.fingerprint, base), read_weights(folder, like)
    shapes = {name: plan.full_shape(name, x) for name, x in like.tensors.items()}
    text, targets = model.text_class, model.lora_targets
    if has_text_names := text.is_source_of(tensors):
        tensors = {text.whole_name(name): x for name, x in tensors.items()}
        state = replace(state, adam={text.whole_name(name): own for name, own in state.adam.items()})
        shapes = {name: shape for name, shape in shapes.items() if text.has(name)}
    if lora := like.lora:
        layers = {x for x in targets.optional if lora_names(x)[0] in tensors} | (set(lora.layers) - targets.optional)
        lora = targets.lora(lora.rank, lora.alpha, layers or lora.layers)
        shapes = targets.tensor_shapes(lora)
    require_shapes(folder, tensors, shapes)
    return SavedWeights({name: tensors[name] for name in shapes}, lora, state, has_text_names and bool(lora))


def read_start(folder: Path, model: Model, like: Weights, plan: ParallelPlan, seed: int) -> SavedWeights:
    """The layers of `like` that the start lacks are initialised from `seed`, and so add nothing yet."""
    if is_foreign_adapter(folder):
        if not like.lora:
            raise InputError(f"{folder} is an adapter, so lora_rank can't be 0. To train all weights, merge it first.")
        pairs = read_pairs(folder, model)
        lora = _with_optional_layers(like.lora, pairs, model, folder)
        tensors = fitted(pairs, model.lora_targets, lora, seed, folder)
        return SavedWeights(tensors, lora, TrainerState(model.fingerprint, 0, {}, {}))
    saved = read_checkpoint(folder, model, like, plan)
    state = replace(saved.state, version=0, adam={})
    if not (like.lora and saved.lora) or saved.lora == like.lora:
        return replace(saved, state=state)
    lora = _with_optional_layers(like.lora, saved.lora.layers, model, folder)
    return SavedWeights(model.lora_targets.new_tensors(lora, seed) | saved.tensors, lora, state)


def _with_optional_layers(lora: Lora, saved: Collection[str], model: Model, folder: Path) -> Lora:
    """Adds the optional layers that a start has trained, since without them it would compute something else."""
    targets, missing = model.lora_targets, set(saved) - set(lora.layers)
    added = (missing & targets.optional) | (targets.experts if missing & targets.experts else set())
    if added:
        log.warning(
            "%s adapts layers that the settings leave out, such as %s. They go on training.", folder, min(added)
        )
    return targets.lora(lora.rank, lora.alpha, added | set(lora.layers))
