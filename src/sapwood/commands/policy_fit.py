"""Whether training a published robot policy fits a GPU. It works from the checkpoint's shapes, and reads no weights."""

import math
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from sapwood.commands.job_memory import TRAINED_BYTES
from sapwood.config.schema import Config
from sapwood.control.envs.spaces import Spaces, dtype_of
from sapwood.control.policies.base_policy import new_policy
from sapwood.control.policies.pretrained_policy import Footprint, PretrainedPolicy
from sapwood.control.setup import ControlSetup
from sapwood.core.errors import InputError

MARGIN = 0.9
"""The share of a card that tensors can fill. CUDA itself and the allocator's fragments take the rest."""


@dataclass(frozen=True)
class PolicyFit:
    """Sizes are in bytes."""

    footprint: Footprint
    environments: int
    micro_batch_size: int
    observation_bytes: int
    free: int

    @property
    def trained(self) -> int:
        return TRAINED_BYTES * self.footprint.trained_parameters

    @property
    def sampling(self) -> int:
        return self.environments * self.footprint.sampling_bytes

    @property
    def update(self) -> int:
        return self.micro_batch_size * self.footprint.training_bytes

    @property
    def needed(self) -> int:
        return int((self.footprint.frozen_bytes + self.trained + max(self.sampling, self.update)) / MARGIN)

    @property
    def host_per_decision(self) -> int:
        """A step's observations are held as episodes, and again as the update's one batch."""
        return 2 * self.observation_bytes

    @property
    def fits(self) -> bool:
        return self.needed <= self.free

    def remedies(self, config: Config) -> list[str]:
        """The overrides that together make it fit. Empty if none do."""
        if not replace(self, environments=1, micro_batch_size=1).fits:
            return []
        room = int(MARGIN * self.free) - self.footprint.frozen_bytes - self.trained
        rows_key = "loop.batch_size" if config.control.horizon else "control.num_envs"
        limits = {
            "control.micro_batch_size": (self.micro_batch_size, room // self.footprint.training_bytes),
            rows_key: (self.environments, room // self.footprint.sampling_bytes),
        }
        return [f"{key}={2 ** int(math.log2(most))}" for key, (now, most) in limits.items() if most < now]


def policy_fit(config: Config, free: int) -> PolicyFit:
    """It starts one simulator, to learn its spaces."""
    if not config.policy.traits.is_large:
        raise _not_estimated(config)
    with closing((setup := ControlSetup(config)).env) as env:
        env.open(1, renders=False)
    if not isinstance(policy := new_policy(config.policy, env.spaces), PretrainedPolicy):
        raise _not_estimated(config)
    rows = config.control.micro_batch_size or policy.micro_batch_size
    return PolicyFit(policy.footprint(), setup.environments, rows, _observation_bytes(env.spaces), free)


def _not_estimated(config: Config) -> InputError:
    return InputError(f"--gpu-gb is for a language model or a published robot policy, not {config.policy.name}")


def _observation_bytes(spaces: Spaces) -> int:
    return sum(math.prod(shape) * np.dtype(dtype_of(name)).itemsize for name, shape in spaces.observations.items())
