"""Runs a batch through the model in micro-batches, applies the loss, and gathers the results from all ranks."""

from collections import ChainMap, Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sapwood.algorithms.losses import TokenBatch, TokenLoss, per_token
from sapwood.config.choice import LossChoice
from sapwood.core.errors import InputError
from sapwood.engine.model.device import is_cuda
from sapwood.engine.model.weights import Weights
from sapwood.engine.parallel.plan import ParallelPlan
from sapwood.engine.scoring.datum import LOSS_INPUTS, Datum, Targets, check_data
from sapwood.engine.scoring.score import BatchScorer, Scored, output_names
from sapwood.engine.tree.micro_batches import MicroBatch
from sapwood.engine.tree.tensors import to_device

_REUSED = "reused"


class BatchLoss:
    """A loss function with its batch: it builds each micro-batch's `TokenBatch`, and sums the result."""

    def __init__(self, loss_fn: str | TokenLoss, options: Mapping[str, float] | None, data: Sequence[Datum]) -> None:
        if isinstance(loss_fn, str):
            self._loss_fn = LossChoice.parse({**(options or {}), "name": loss_fn}).bind()
        else:
            self._loss_fn = partial(loss_fn, **options or {})
        # Decided over the whole batch, so that a missing input fails the first micro-batch, before any backward.
        self._given = [name for name in LOSS_INPUTS if all(getattr(datum, name) is not None for datum in data)]
        if len({datum.sequence_ratio_mask is None for datum in data}) > 1:
            raise InputError("give sequence_ratio_mask in every datum, or in none")
        self.sums: dict[str, list[Tensor]] = defaultdict(list)
        """What the loss has logged, summed over each micro-batch. Reading them sooner would make a GPU wait."""

    def apply(self, data: Sequence[Datum], scorer: BatchScorer, places: slice) -> Tensor:
        """The loss of some whole datums. If autograd is on, the scorer is given its gradient."""
        trains = torch.is_grad_enabled()
        outputs = {name: x[places].clone().requires_grad_(trains) for name, x in scorer.outputs.items()}
        loss = self._loss(data, outputs)
        if trains:
            loss.backward()
        for name, values in outputs.items():
            if values.grad is not None:
                scorer.set_grad(name, places, values.grad)
        return loss.detach()

    def _loss(self, data: Sequence[Datum], outputs: Mapping[str, Tensor]) -> Tensor:
        logprobs, device = outputs["logprobs"], outputs["logprobs"].device
        inputs = {
            name: to_device(np.concatenate([getattr(datum, name) for datum in data], dtype=np.float32), device)
            for name in self._given
        }
        owners = np.repeat(np.arange(len(data)), [len(datum.target_tokens) for datum in data])
        inputs |= {name: x for name, x in outputs.items() if name != "logprobs"}
        batch = TokenBatch(logprobs, to_device(owners, device), inputs)
        losses = per_token(self._loss_fn, batch)
        for name, values in batch.logged.items():
            self.sums[name].append(values.sum())
        return (losses * to_device(np.array([datum.loss_scale for datum in data], np.float32)[owners], device)).sum()


@dataclass
class _RankOutput:
    outputs: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    """By datum, and then by name."""
    loss: float = 0.0
    tokens_computed: int = 0
    tokens_recomputed: int = 0
    metrics: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class ForwardOutput:
    logprobs: list[Tensor]
    """For each datum, [targets], on the CPU."""
    loss: float
    """Summed over tokens and datums."""
    tokens_computed: int
    entropy: list[Tensor] | None = None
    values: list[Tensor] | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    """What the loss logged, summed over tokens."""
    tokens_recomputed: int = 0
    """How many of the tokens also had an earlier forward pass, for the states that their descendants start from."""
    reused: Sequence[Tensor] = ()
    """For each datum, [targets]: whether the sampler's activations stood in for the trainer's."""


@dataclass(frozen=True)
class Passes:
    """Runs one batch's forward passes and, with gradients enabled, its backward passes."""

    plan: ParallelPlan
    weights: Weights
    batch_loss: BatchLoss | None
    entropy: bool
    value_head: Mapping[str, Tensor] | None

    @property
    def names(self) -> list[str]:
        return output_names(self.entropy, self.value_head)

    def run(self, data: Sequence[Datum], parameters: Sequence[Tensor]) -> ForwardOutput:
        checked = check_data(data, self.plan.model)
        ranks = self.plan.gather_results(self._run_with_oom_retry(data, checked, parameters))
        scores, metrics = ChainMap(*(rank.outputs for rank in ranks)), Counter[str]()
        for rank in ranks:
            metrics.update(rank.metrics)
        names = [*self.names, _REUSED]
        found = {key: [scores.get(i, {}).get(key, torch.empty(0)) for i in range(len(data))] for key in names}
        loss, tokens = sum(rank.loss for rank in ranks), sum(rank.tokens_computed for rank in ranks)
        others = found.get("entropy"), found.get("values"), dict(metrics), sum(rank.tokens_recomputed for rank in ranks)
        return ForwardOutput(found["logprobs"], loss, tokens, *others, found[_REUSED])

    def scorer(self, data: Sequence[Targets]) -> BatchScorer:
        plan = self.plan
        return BatchScorer(plan.model, data, self.entropy, self.value_head, plan.forward, plan.new_states)

    def _run_with_oom_retry(
        self, data: Sequence[Datum], checked: Sequence[Targets], parameters: Sequence[Tensor]
    ) -> _RankOutput:
        """An attempt that runs out of memory leaves a partial gradient, so a retry first restores the earlier one."""
        can_fail = is_cuda(self.plan.model.device) and not self.plan.is_sharded  # on a CPU, the OS kills the process
        watched = parameters if can_fail and torch.is_grad_enabled() else ()
        pending = [None if x.grad is None else x.grad.clone() for x in watched]
        while True:
            try:
                return self._run_local(data, checked)
            except torch.OutOfMemoryError:
                if not (can_fail and self.plan.model.halve_budget()):
                    raise
            for parameter, gradient in zip(watched, pending, strict=True):
                parameter.grad = None if gradient is None else gradient.clone()

    def _run_local(self, data: Sequence[Datum], checked: Sequence[Targets]) -> _RankOutput:
        batch_loss, own, trains = self.batch_loss, _RankOutput(), torch.is_grad_enabled()
        if batch_loss:
            batch_loss.sums.clear()
        indices, losses = self.plan.own_data(checked), []
        scorer = self.scorer([checked[i] for i in indices])

        def score(batch: MicroBatch) -> Scored:
            scored = scorer.score(batch)
            finished, places = scorer.finished(batch)
            if batch_loss and finished:
                losses.append(batch_loss.apply([data[indices[i]] for i in finished], scorer, places))
            return scored

        batches = scorer.schedule.backward if trains else scorer.schedule.forward
        self.plan.run(scorer, batches, self.weights, score)
        own.tokens_recomputed = sum(len(batch.nodes) for batch in batches if batch.is_repeated)
        own.tokens_computed = sum(len(batch.nodes) for batch in batches) - own.tokens_recomputed
        own.loss = _total(losses)
        own.metrics = {name: _total(sums) for name, sums in batch_loss.sums.items()} if batch_loss else {}
        columns = {name: values.cpu() for name, values in scorer.outputs.items()}
        columns[_REUSED] = torch.from_numpy(scorer.reused)
        for i, span in scorer.spans.items():
            own.outputs[indices[i]] = {name: x[span].clone() for name, x in columns.items()}  # a view pickles its base
        return own


def _total(scalars: list[Tensor]) -> float:
    return sum(torch.stack(scalars).tolist() if scalars else (), 0.0)
