"""A policy's decisions (one action chunk each), and the passes that score them, divided among the ranks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

import torch
from torch import Tensor

from sapwood.control.envs.batched_env import Observations
from sapwood.control.policies.base_policy import BasePolicy, Evaluation
from sapwood.core.errors import InputError
from sapwood.core.records import Trajectory
from sapwood.engine.parallel.process_group import ProcessGroup
from sapwood.system.progress import note_progress

PASS_ROWS = 1024
"""The rows of a forward pass with no gradient, where no micro-batch size is set."""


@dataclass(frozen=True)
class Decisions:
    observations: Observations
    actions: Tensor
    """[rows, chunk, action size]"""
    taken: Tensor
    """[rows, chunk]"""

    @classmethod
    def of(cls, trajectories: Sequence[Trajectory]) -> Decisions:
        names = trajectories[0].observations
        return cls(
            {name: torch.cat([trajectory.observations[name] for trajectory in trajectories]) for name in names},
            torch.cat([trajectory.actions for trajectory in trajectories]),
            torch.cat([trajectory.taken for trajectory in trajectories]),
        )

    def __getitem__(self, rows: Tensor | slice) -> Decisions:
        return Decisions({n: part[rows] for n, part in self.observations.items()}, self.actions[rows], self.taken[rows])


@dataclass(frozen=True)
class Scorer:
    """Decisions may be kept in host memory. Each pass then copies its own to the policy's `device`."""

    policy: BasePolicy
    device: torch.device
    ranks: ProcessGroup
    micro_batch_size: int | None
    is_sharded: bool
    """FSDP all-gathers in every pass, so a rank with no rows left must make a pass all the same."""

    def score(self, decisions: Decisions, imitating: torch.Generator | None = None) -> Evaluation:
        """Log-probs and entropies are [rows]: sums over the actions of each chunk that were executed."""
        policy, observations, actions, taken = self.policy, decisions.observations, decisions.actions, decisions.taken
        if is_on_host := actions.device.type != self.device.type:
            observations = {name: part.to(self.device) for name, part in observations.items()}
            actions = actions.to(self.device)
        if imitating is None:
            logprobs, entropy, values = policy.default_forward(observations, actions)
        else:
            logprobs, entropy, values = policy.imitate(observations, actions, imitating)
        if logprobs.shape != taken.shape or (values is not None and values.shape != logprobs.shape[:1]):
            raise InputError(
                f"{type(policy).__name__}.default_forward must give logprobs of shape {tuple(taken.shape)}, and "
                "one value for each row"
            )
        if is_on_host:
            logprobs, entropy, values = logprobs.cpu(), entropy.cpu(), None if values is None else values.cpu()
        if taken.shape[1] == 1:  # a decision's first action is always taken
            return Evaluation(logprobs.reshape(-1), entropy.reshape(-1), values)
        return Evaluation((logprobs * taken).sum(1), (entropy * taken).sum(1), values)

    def column(self, decisions: Decisions, name: str) -> list[float] | None:
        """One field of every decision's `Evaluation`, with no gradient. None if the policy leaves it out."""
        size, share, own = self.micro_batch_size or PASS_ROWS, self.ranks.share, []
        for first in range(share.index * size, len(decisions.actions) + share.index * size, share.count * size):
            if len((part := decisions[first : first + size]).actions):
                with torch.no_grad():
                    found = getattr(self.score(part), name)
                own.append(None if found is None else found.tolist())
            elif self.is_sharded:
                with torch.no_grad():
                    self.score(decisions[:1])
            note_progress()
        passes = list(chain.from_iterable(zip_longest(*self.ranks.gather(own), fillvalue=[])))
        return None if None in passes else list(chain.from_iterable(passes))

    def micro_batches(self, rows: int) -> Iterator[slice]:
        """This rank's parts of a minibatch. Every rank gets as many, so some may be empty."""
        share = self.ranks.share
        each = math.ceil(rows / share.count)
        stride = share.count * math.ceil(each / math.ceil(each / (self.micro_batch_size or each)))
        return (slice(first + share.index, first + stride, share.count) for first in range(0, rows, stride))
