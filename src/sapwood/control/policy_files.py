"""The files of an action policy's checkpoint."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from sapwood.control.envs.spaces import Spaces
from sapwood.control.policies.base_policy import BasePolicy
from sapwood.control.policies.pretrained_policy import trained_state
from sapwood.control.sharding import gathered, is_sharded, local, own_part
from sapwood.core.errors import InputError
from sapwood.core.records import UnfinishedEpisode
from sapwood.engine.trainer.trainer_state import read_fields, write_fields
from sapwood.system.format_version import current_fields, with_version

_WEIGHTS, _SPACES = "policy.safetensors", "spaces.json"


@dataclass(frozen=True)
class LearnerState:
    adam: dict[str, Tensor]
    """Each Adam moment is one flat vector, over the parameters in `order`."""
    order: list[str]
    returns: dict[str, Any]
    unfinished: list[UnfinishedEpisode]
    world_model: dict[str, Any] | None


def write_state(state: LearnerState, folder: Path) -> None:
    write_fields(vars(state) | {"unfinished": list(map(vars, state.unfinished))}, folder)


def read_state(folder: Path, device: torch.device) -> LearnerState:
    fields = read_fields(folder)
    unfinished = [UnfinishedEpisode(**own | {"actions": own["actions"].to(device)}) for own in fields["unfinished"]]
    return LearnerState(fields["adam"], fields["order"], fields["returns"], unfinished, fields["world_model"])


def whole_state(policy: BasePolicy) -> dict[str, Tensor]:
    """A copy on the CPU of what is saved and sent. If the policy is sharded, every rank must call it."""
    return {name: gathered(local(x), x).contiguous() for name, x in trained_state(policy).items()}


def write_policy(tensors: dict[str, Tensor], spaces: Spaces, folder: Path) -> None:
    (folder / _WEIGHTS).write_bytes(safetensors.torch.save(tensors))
    write_spaces(spaces, folder)


def write_spaces(spaces: Spaces, folder: Path) -> None:
    (folder / _SPACES).write_text(json.dumps(with_version(spaces.to_json())) + "\n")


def read_spaces(folder: Path) -> Spaces:
    return Spaces.from_json(current_fields(json.loads((folder / _SPACES).read_text()), folder))


def load_policy(policy: BasePolicy, folder: Path) -> None:
    if (spaces := read_spaces(folder)) != policy.spaces:
        bounds = " and other bounds" if str(spaces) == str(policy.spaces) else ""
        raise InputError(f"{folder} was trained on {spaces}. This environment has {policy.spaces}{bounds}.")
    tensors = safetensors.torch.load_file(folder / _WEIGHTS)
    saved, own = ({name: list(x.shape) for name, x in source.items()} for source in (tensors, trained_state(policy)))
    if name := next((name for name in saved | own if saved.get(name) != own.get(name)), None):
        raise InputError(
            f"{folder} holds another policy: its {name} is {saved.get(name, 'absent')}, and here it is "
            f"{own.get(name, 'absent')}. Give the `policy` section of that run."
        )
    assign_state(policy, tensors)


def assign_state(policy: BasePolicy, tensors: dict[str, Tensor]) -> None:
    """Takes what `whole_state` gave, under any sharding."""
    sharded = {name: x for name, x in trained_state(policy).items() if is_sharded(x)}
    policy.load_state_dict({name: x for name, x in tensors.items() if name not in sharded}, strict=False)
    for name, own in sharded.items():
        local(own).copy_(own_part(tensors[name], own))
