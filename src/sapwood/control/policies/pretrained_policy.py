"""`PretrainedPolicy`: a policy that starts from a large published model, and trains some of its tensors."""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from sapwood.config.choice import PolicyChoice
from sapwood.config.control import ControlConfig
from sapwood.control.envs.spaces import Spaces
from sapwood.control.policies.base_policy import BasePolicy, new_policy
from sapwood.control.sharding import shard_layers
from sapwood.core.errors import InputError
from sapwood.core.records import derive_seed
from sapwood.engine.parallel.process_group import ProcessGroup


@dataclass(frozen=True)
class Footprint:
    """What a policy holds on a GPU, worked out from its shapes."""

    frozen_bytes: int
    trained_parameters: int
    sampling_bytes: int
    """The most that one row adds while actions are sampled."""
    training_bytes: int
    """The most that one row of a micro-batch adds in a forward and backward pass."""


@dataclass(frozen=True)
class Exported:
    loader: str
    """How to load the folder, in one line, where `{folder}` stands for its quoted path."""
    code: str
    """The same as a few lines of Python."""
    adapter_of: str | None = None
    """The base model, if the folder is a PEFT adapter. The other fields are then unused."""


class PretrainedPolicy(BasePolicy):
    """Its constructor checks the checkpoint and reads no weights: `load` does. Frozen weights are never saved or sent.

    Trained parameters are float32 and have `requires_grad`. Those of the critic are under `value_head`.
    """

    micro_batch_size = 16
    """How many decisions one pass takes, unless `control.micro_batch_size` is given."""
    mismatch: str
    """What its `meaning` buffer hashes, as an error names it: the base weights, and options that no shape shows."""

    def __init__(self, spaces: Spaces, chunk: int) -> None:
        super().__init__(spaces, chunk)
        self.register_load_state_dict_pre_hook(_require_same_meaning)

    @abstractmethod
    def load(self, device: torch.device, shards: ProcessGroup | None = None) -> None:
        """Reads the weights straight onto `device`. With `shards`, FSDP divides the model among those ranks."""

    def load_for_export(self) -> None:
        """Reads as much as `export` needs."""
        self.load(torch.device("cpu"))

    @abstractmethod
    def footprint(self) -> Footprint:
        """It needs no `load`."""

    @abstractmethod
    def export(self, folder: Path) -> Exported:
        """Writes the policy in the format of the tool that its model came from."""

    def recorded_values(self, actions: Tensor) -> Tensor | None:
        """The critic's values [rows], if sampling left them in the actions' extra columns. That saves a pass."""
        return None


def _require_same_meaning(policy: PretrainedPolicy, saved: dict[str, Tensor], prefix: str, *_: object) -> None:
    if saved[f"{prefix}meaning"].item() != policy.get_buffer("meaning").item():
        raise InputError(f"the saved policy has another {policy.mismatch}. Give those of its run.")


def load_policy_on(
    device: torch.device, choice: PolicyChoice, spaces: Spaces, seed: int = 0, shards: ProcessGroup | None = None
) -> BasePolicy:
    policy = new_policy(choice, spaces, seed)
    if not isinstance(policy, PretrainedPolicy):
        policy.to(device)
        if shards:
            shard_layers(policy, shards, device)
        return policy
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "policy"))
        policy.load(device, shards)
    return policy.eval()


def micro_batch_size(policy: BasePolicy, config: ControlConfig) -> int | None:
    return config.micro_batch_size or (policy.micro_batch_size if isinstance(policy, PretrainedPolicy) else None)


def trained_state(policy: BasePolicy) -> dict[str, Tensor]:
    """What a checkpoint holds and a rollout worker is sent: the state dict, less a pretrained model's frozen part."""
    state = policy.state_dict()
    if not isinstance(policy, PretrainedPolicy):
        return state
    frozen = {name for name, x in policy.named_parameters(remove_duplicate=False) if not x.requires_grad}
    return {name: tensor for name, tensor in state.items() if name not in frozen}
