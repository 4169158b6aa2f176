"""Where an action policy runs, and where its rollouts are kept."""

from typing import NamedTuple, Self

import torch

from sapwood.config.schema import Config
from sapwood.engine.model.device import choose_device


class Devices(NamedTuple):
    policy: torch.device
    rollouts: torch.device
    """Host memory for a large policy: one step's frames on LIBERO are 10 GB."""

    @classmethod
    def of(cls, config: Config) -> Self:
        device = choose_device(config.model.device)
        return cls(device, torch.device("cpu") if config.policy.traits.is_large else device)
