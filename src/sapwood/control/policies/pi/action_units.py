"""`ActionUnits`: converts states and actions between the environment's units and the model's."""

import logging

import torch
from torch import Tensor, nn

from sapwood.control.envs.spaces import Spaces
from sapwood.control.notices import say_once
from sapwood.control.policies.pi.lerobot_config import ACTION, STATE, Feature, LeRobotConfig
from sapwood.control.policies.pi.normalizer import Normalizer
from sapwood.control.policies.pi.processors import Processors
from sapwood.core.errors import InputError


class ActionUnits(nn.Module):
    relative: Tensor

    def __init__(self, spaces: Spaces, config: LeRobotConfig, processors: Processors) -> None:
        super().__init__()
        self.state, self.targets, self.outputs = processors.state, processors.targets, processors.actions
        (state_size,), size = spaces.observations["state"], spaces.action_size
        _require_size("state", state_size, self.state, config.input_features.get(STATE), config.max_state_dim)
        for normalizer in (self.outputs, self.targets):
            _require_size("action", size, normalizer, config.output_features.get(ACTION), config.max_action_dim)
        if config.type == "pi0" and state_size > config.max_state_dim:
            raise InputError(f"the state has {state_size} numbers, and max_state_dim is {config.max_state_dim}")
        if size > config.max_action_dim:
            raise InputError(f"an action has {size} numbers, and max_action_dim is {config.max_action_dim}")
        relative = processors.relative_dimensions(size)
        self._is_relative = any(relative)
        if self._is_relative and state_size < size:
            raise InputError(f"the checkpoint's {size} actions are relative to a state of only {state_size} numbers")
        self.register_buffer("relative", torch.tensor(relative), persistent=False)

    def _origin(self, state: Tensor) -> Tensor:
        return (state[:, : len(self.relative)] * self.relative)[:, None]

    def to_model(self, actions: Tensor, state: Tensor) -> Tensor:
        """`actions` [rows, chunk, action size] and `state` [rows, numbers] are as the environment has them."""
        return self.targets(actions - self._origin(state) if self._is_relative else actions)

    def to_environment(self, actions: Tensor, state: Tensor) -> Tensor:
        actions = self.outputs.inverse(actions)
        return actions + self._origin(state) if self._is_relative else actions


def _require_size(what: str, size: int, normalizer: Normalizer, feature: Feature | None, padded: int) -> None:
    """A base checkpoint has no statistics and declares the padded size, so it takes any robot."""
    declared = feature.shape[-1] if feature and feature.shape and feature.shape[-1] != padded else None
    if (expected := normalizer.size or declared) not in (None, size):
        raise InputError(
            f"the environment's {what} has {size} numbers, and the checkpoint's has {expected}. To fine-tune it for "
            "another robot, set policy.statistics to the meta/stats.json of that robot's data set."
        )
    if normalizer.lacks_statistics:
        message = f"The checkpoint has no statistics of the {what}, which is left unscaled. See policy.statistics."
        say_once(logging.WARNING, message)
