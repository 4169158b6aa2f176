"""All that a trainer saves besides its weights: `trainer_state.pt` or, from a sharded model, files for each rank.

A sharded checkpoint has `KIND-RANK.safetensors` for Adam's two moments, for any value head and, if all of them train,
for the weights. A rank with nothing of a kind writes no file. `trainer_state.json` has the rest, and lists the files.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from sapwood.core.errors import InputError
from sapwood.engine.model.shards import Shard, ShardedTensors
from sapwood.engine.model.tensor_files import open_tensors, write_tensors
from sapwood.engine.parallel.plan import ParallelPlan
from sapwood.system.files import flush_to_disk
from sapwood.system.format_version import current_fields, with_version
from sapwood.system.progress import note_progress

_FILE, _SHARDED_FILE = "trainer_state.pt", "trainer_state.json"
MOMENTS = ("exp_avg", "exp_avg_sq")
Adam = Mapping[str, Mapping[str, Tensor]]
"""By parameter, its `step` and its moments."""


@dataclass(frozen=True)
class TrainerState:
    """What a checkpoint holds. No tensor is read until it is asked for."""

    base: str
    """The fingerprint of the base model."""
    version: int = 0
    steps: Mapping[str, float] = field(default_factory=dict)
    """By parameter, how many steps Adam has taken."""
    moments: Mapping[str, ShardedTensors] = field(default_factory=dict)
    value_head: Mapping[str, Tensor] = field(default_factory=dict)
    weights: ShardedTensors | None = None
    """Full weights that were saved in shards."""

    def without_optimizer(self) -> "TrainerState":
        return replace(self, version=0, steps={}, moments={})


def write_fields(fields: Mapping[str, Any], folder: Path) -> None:
    with (folder / _FILE).open("wb") as file:
        try:
            torch.save(with_version(fields), file)
        except RuntimeError as error:  # torch reports a full disk this way
            raise OSError(f"{file.name}: {error.__context__ or error}") from error


def read_fields(folder: Path, mmap: bool = False) -> dict[str, Any]:
    if not (folder / _FILE).is_file():
        raise InputError(f"{folder} has no {_FILE}")
    return current_fields(torch.load(folder / _FILE, map_location="cpu", weights_only=True, mmap=mmap), folder)


def write_shards(
    folder: Path, plan: ParallelPlan, version: int, tensors: Mapping[str, Mapping[str, Tensor]], adam: Adam
) -> None:
    """Every rank calls it with its `tensors` by kind. They write last, so one that fails keeps no other waiting."""
    kinds = {**tensors, **{key: {name: own[key] for name, own in adam.items()} for key in MOMENTS}}
    owned = plan.owned(dict.fromkeys(name for own in kinds.values() for name in own))
    files = {
        f"{kind}-{plan.world.share.index:05d}.safetensors": parts
        for kind, own in kinds.items()
        if (parts := {name: own[name] for name in owned if name in own})
    }
    ranks = plan.world.gather((list(files), {name: float(own["step"]) for name, own in adam.items()}))
    folder.mkdir(parents=True, exist_ok=True)
    for file, parts in files.items():
        write_tensors(folder / file, parts, {x: plan.shards.get(x) or Shard.all_of(parts[x].shape) for x in parts})
        flush_to_disk(folder / file)
        note_progress()
    if plan.is_main:
        fields = {"base": plan.model.fingerprint, "version": version, "files": [x for own, _ in ranks for x in own]}
        fields["steps"] = {name: step for _, steps in ranks for name, step in steps.items()}
        (folder / _SHARDED_FILE).write_text(json.dumps(with_version(fields), indent=2) + "\n")


def read_state(folder: Path, base: str, base_name: str) -> TrainerState:
    """Refuses a state that was not trained from the model whose fingerprint is `base`."""
    state = _read_shards(folder) if (folder / _SHARDED_FILE).is_file() else _read_whole(folder)
    if state.base != base:
        raise InputError(f"{folder} was trained from other base weights than those of {base_name}")
    return state


def _read_whole(folder: Path) -> TrainerState:
    fields = read_fields(folder, mmap=True)
    if "base" not in fields:  # an action policy's
        return TrainerState("")
    steps = {name: float(own["step"]) for name, own in fields["adam"].items()}
    moments = {key: ShardedTensors.of({name: own[key] for name, own in fields["adam"].items()}) for key in MOMENTS}
    return TrainerState(fields["base"], fields["version"], steps, moments, fields["value_head"])


def _read_shards(folder: Path) -> TrainerState:
    fields = current_fields(json.loads((folder / _SHARDED_FILE).read_bytes()), folder)

    def of_kind(kind: str) -> ShardedTensors:
        try:
            return open_tensors(folder / Path(file).name for file in fields["files"] if file.startswith(f"{kind}-"))
        except (FileNotFoundError, SafetensorError) as error:
            raise InputError(f"{folder} lacks a shard, or has a damaged one: {error}") from None

    moments, weights = {key: of_kind(key) for key in MOMENTS}, of_kind("weights") or None
    return TrainerState(fields["base"], fields["version"], fields["steps"], moments, of_kind("value_head"), weights)
