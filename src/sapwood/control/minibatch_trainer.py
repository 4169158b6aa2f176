"""Scores a policy's decisions (one action chunk each), and trains on them in epochs of minibatches."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean

import torch
from torch import Tensor

from sapwood.algorithms.losses import TokenBatch, TokenLoss
from sapwood.algorithms.objective import loss_metrics
from sapwood.config.sections import LoopConfig
from sapwood.control.envs.batched_env import Observations
from sapwood.control.optimizer import FlatAdam
from sapwood.control.policies.base_policy import BasePolicy, Evaluation
from sapwood.core.errors import InputError
from sapwood.core.records import Metrics, Trajectory, derive_seed
from sapwood.engine.parallel.process_group import ProcessGroup
from sapwood.system.progress import note_progress

PASS_ROWS = 1024
"""The micro-batch size of a no-gradient forward pass, which bounds its memory."""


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

    def split(self, parts: int) -> Iterator[Decisions]:
        columns = (x.tensor_split(parts) for x in (self.actions, self.taken, *self.observations.values()))
        for actions, taken, *seen in zip(*columns, strict=True):
            yield Decisions(dict(zip(self.observations, seen, strict=True)), actions, taken)

    def score(self, policy: BasePolicy, imitating: torch.Generator | None = None) -> Evaluation:
        """Log-probs and entropies are [rows]: sums over the actions of each chunk that were executed."""
        if imitating is None:
            logprobs, entropy, values = policy.default_forward(self.observations, self.actions)
        else:
            logprobs, entropy, values = policy.imitate(self.observations, self.actions, imitating)
        if logprobs.shape != self.taken.shape or (values is not None and values.shape != logprobs.shape[:1]):
            raise InputError(
                f"{type(policy).__name__}.default_forward must give logprobs of shape {tuple(self.taken.shape)}, and "
                "one value for each row"
            )
        if self.taken.shape[1] == 1:  # a decision's first action is always taken
            return Evaluation(logprobs.reshape(-1), entropy.reshape(-1), values)
        return Evaluation((logprobs * self.taken).sum(1), (entropy * self.taken).sum(1), values)

    def score_no_grad(self, policy: BasePolicy) -> Iterator[Evaluation]:
        for first in range(0, len(self.actions), PASS_ROWS):
            with torch.no_grad():
                scores = self[first : first + PASS_ROWS].score(policy)
            note_progress()
            yield scores


@dataclass(frozen=True)
class MinibatchTrainer:
    policy: BasePolicy
    adam: FlatAdam
    config: LoopConfig
    group: ProcessGroup

    def run(
        self, decisions: Decisions, inputs: dict[str, Tensor], rows: Tensor, loss_fn: TokenLoss, lr: float, seed: int
    ) -> Metrics:
        """Trains on `rows`. `inputs` holds the loss's inputs, and `scale`: each row's weight in the loss."""
        parts = min(self.config.num_substeps, len(rows))
        inputs = inputs | {"scale": inputs["scale"] * parts}
        places = torch.arange(len(rows), device=rows.device)
        batches: dict[int, TokenBatch] = {}
        losses, norms, imitating = [], [], None
        if self.config.advantage.traits.imitates:
            imitating = torch.Generator(rows.device).manual_seed(derive_seed(seed, self.group.share.index))
        for number, (part, given) in enumerate(self._minibatches(decisions, inputs, rows, parts, seed)):
            loss = None
            if len(part.actions):
                scores = part.score(self.policy, imitating)
                given |= {"entropy": scores.entropy} | ({} if scores.values is None else {"values": scores.values})
                batches[number] = batch = TokenBatch(scores.logprobs, places[: len(part.actions)], given)
                loss = loss_fn(batch) @ given["scale"]
                losses.append(loss.detach())
            norms.append(self.adam.step(loss, lr))

        names = dict.fromkeys(name for batch in batches.values() for name in batch.logged)
        own_logged = {name: _total([batch.logged[name] for batch in batches.values()]) for name in names}
        entropy = _total([batch.entropy.detach() for number, batch in batches.items() if number < parts])
        own_gaps = (batches[0].logprobs - batches[0].sampled_logprobs).abs().tolist() if 0 in batches else []
        own = own_logged, _total([loss[None] for loss in losses]), entropy, own_gaps
        all_logged, all_losses, entropies, gaps = zip(*self.group.gather(own), strict=True)
        logged: Counter[str] = Counter()
        for sums in all_logged:
            logged.update(sums)
        return {
            **loss_metrics(logged, self.config.epochs * len(decisions.actions)),
            "loss": sum(all_losses) / len(norms),
            "grad_norm": sum(norms) / len(norms),
            "entropy": sum(entropies) / len(rows),
            "logprob_gap": max(chain(*gaps)),
            "logprob_gap_mean": fmean(chain(*gaps)),
            "updates": sum(map(math.isfinite, norms)),
        }

    def _minibatches(
        self, decisions: Decisions, inputs: dict[str, Tensor], rows: Tensor, parts: int, seed: int
    ) -> Iterator[tuple[Decisions, dict[str, Tensor]]]:
        generator, share = torch.Generator().manual_seed(seed), self.group.share
        for _ in range(self.config.epochs):
            order = rows[torch.randperm(len(rows), generator=generator)]
            columns = (column[order].tensor_split(parts) for column in inputs.values())
            for part, *given in zip(decisions[order].split(parts), *columns, strict=True):
                if share.count > 1:
                    own = slice(share.index, None, share.count)
                    part, given = part[own], [column[own] for column in given]
                yield part, dict(zip(inputs, given, strict=True))


def _total(tensors: list[Tensor]) -> float:
    return torch.cat(tensors).sum().item() if tensors else 0.0
