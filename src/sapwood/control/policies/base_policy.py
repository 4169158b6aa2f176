"""`BasePolicy`: what the collector and the learner ask of an action policy."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sapwood.config.choice import PolicyChoice
from sapwood.control.envs.batched_env import Observations
from sapwood.control.envs.spaces import Spaces
from sapwood.core.errors import InputError
from sapwood.core.records import derive_seed


class Prediction(NamedTuple):
    actions: Tensor
    """[rows, chunk, action size], as sampled. The environment clips them, and the policy is trained on them unclipped.

    A policy may append extra columns to each action for its own use. Only `default_forward` receives them.
    """
    logprobs: Tensor
    """[rows, chunk]: each action's log-prob, given the observation and the chunk's earlier actions."""


class Evaluation(NamedTuple):
    logprobs: Tensor
    """[rows, chunk]"""
    entropy: Tensor
    """[rows, chunk]"""
    values: Tensor | None = None
    """[rows]. Only an advantage with a critic needs them."""


class BasePolicy(nn.Module, ABC):
    """An action policy. Only parameters and buffers are checkpointed. It stays in `eval` mode, so dropout is off."""

    float_bits = 32
    """16 if it computes in half precision, where scoring may differ from sampling by more."""

    def __init__(self, spaces: Spaces, chunk: int = 1) -> None:
        super().__init__()
        self.spaces = spaces
        self.chunk = chunk
        """How many actions it gives for one observation."""

    @abstractmethod
    def predict_action_batch(
        self, observations: Observations, temperature: float = 1.0, generator: torch.Generator | None = None
    ) -> Prediction:
        """At temperature 0 it gives its likeliest actions. All its randomness must come from `generator`."""

    @abstractmethod
    def default_forward(self, observations: Observations, actions: Tensor) -> Evaluation:
        """Scores `actions` [rows, chunk, action size] at temperature 1, with gradients."""

    def imitate(self, observations: Observations, actions: Tensor, generator: torch.Generator) -> Evaluation:
        """Scores demonstrated actions, which have no extra columns. Behaviour cloning maximises the `logprobs`."""
        return self.default_forward(observations, actions)

    def observe(self, observations: Observations) -> None:
        """Updates any statistics of observations. It is never called between a batch's sampling and its update."""


def new_policy(choice: PolicyChoice, spaces: Spaces, seed: int = 0) -> BasePolicy:
    """On the CPU. A `PretrainedPolicy` has read no weights yet."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "policy"))
        policy = choice.bind()(spaces)
    if not isinstance(policy, BasePolicy):
        raise InputError(f"a policy must be a sapwood.BasePolicy, and {choice.name} gives {type(policy).__name__}")
    return policy.eval()
