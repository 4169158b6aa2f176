"""Runs a batch through the model in micro-batches, applies the loss, and gathers the results from all ranks."""

from collections import ChainMap, Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sapwood.algorithms.losses import TokenBatch, TokenLoss, per_token
from sapwood.config.choice import LossChoice
from sapwood.core.errors import InputError
from sapwood.engine.model.weights import Weights
from sapwood.engine.parallel.plan import ParallelPlan
from sapwood.engine.scoring.datum import LOSS_INPUTS, Datum, Targets, check_data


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
        self.metrics: dict[str, float] = defaultdict(float)
        """What the loss has logged so far, summed over tokens."""

    def loss(self, data: Sequence[Datum], outputs: Mapping[str, Tensor]) -> Tensor:
        logprobs = outputs["logprobs"]
        inputs = {
            name: logprobs.new_tensor(np.concatenate([getattr(datum, name) for datum in data], dtype=np.float32))
            for name in self._given
        }
        owners = torch.from_numpy(np.repeat(np.arange(len(data)), [len(datum.target_tokens) for datum in data]))
        inputs |= {name: x for name, x in outputs.items() if name != "logprobs"}
        batch = TokenBatch(logprobs, owners.to(logprobs.device), inputs)
        losses = per_token(self._loss_fn, batch)
        for name, values in batch.logged.items():
            self.metrics[name] += float(values.sum())
        return (losses * logprobs.new_tensor([datum.loss_scale for datum in data])[batch.datum]).sum()


RETRIED_DEVICES = {"cuda"}
"""Device types that raise an out-of-memory error. On a CPU, the OS kills the process instead."""


@dataclass
class _RankOutput:
    outputs: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    """By datum, and then by name."""
    loss: float = 0.0
    tokens_computed: int = 0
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


@dataclass(frozen=True)
class Passes:
    """Runs one batch's forward passes. With gradients enabled, each micro-batch's backward follows its forward."""

    plan: ParallelPlan
    weights: Weights
    batch_loss: BatchLoss | None
    entropy: bool
    value_head: Mapping[str, Tensor] | None

    @property
    def _names(self) -> list[str]:
        return ["logprobs", *["entropy"] * self.entropy, *["values"] * bool(self.value_head)]

    def run(self, data: Sequence[Datum], parameters: Sequence[Tensor]) -> ForwardOutput:
        checked = check_data(data, self.plan.model)
        ranks = self.plan.data_group.gather(self._run_with_oom_retry(data, checked, parameters))
        scores, metrics = ChainMap(*(rank.outputs for rank in ranks)), Counter[str]()
        for rank in ranks:
            metrics.update(rank.metrics)
        found = {key: [scores.get(i, {}).get(key, torch.empty(0)) for i in range(len(data))] for key in self._names}
        loss, tokens = sum(rank.loss for rank in ranks), sum(rank.tokens_computed for rank in ranks)
        return ForwardOutput(found["logprobs"], loss, tokens, found.get("entropy"), found.get("values"), dict(metrics))

    def differentiable(self, data: Sequence[Datum]) -> dict[str, Tensor]:
        """Each output as [data, targets] with its graph, for a caller that makes its own loss.

        All but the last micro-batch are recomputed in backward, so that the token budget bounds memory.
        """
        checked = check_data(data, self.plan.model)

        def score(batch: list[int]) -> dict[str, Tensor]:
            with self.plan.using(self.weights):
                return self.plan.score([checked[i] for i in batch], self.entropy, self.value_head).outputs

        *earlier, last = batches = self.plan.micro_batches(checked)
        parts = [*(checkpoint(score, batch, use_reentrant=False) for batch in earlier), score(last)]
        order = torch.tensor(list(chain(*batches)), device=self.plan.model.device).argsort()
        return {name: torch.cat([part[name] for part in parts]).view(len(data), -1)[order] for name in self._names}

    def _run_with_oom_retry(
        self, data: Sequence[Datum], checked: Sequence[Targets], parameters: Sequence[Tensor]
    ) -> _RankOutput:
        """An attempt that runs out of memory leaves a partial gradient, so a retry first restores the earlier one."""
        can_fail = self.plan.model.device.type in RETRIED_DEVICES and self.plan.is_pass_local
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
        plan, batch_loss, names, own = self.plan, self.batch_loss, self._names, _RankOutput()
        if batch_loss:
            own.metrics = batch_loss.metrics = defaultdict(float)
        for batch in plan.micro_batches(checked):
            if not batch:
                plan.empty_pass(self.weights)
                continue
            targets = [checked[i] for i in batch]
            with plan.using(self.weights), plan.model.checkpointing_if_long(max(len(x.tokens) for x in targets)):
                scored = plan.score(targets, self.entropy, self.value_head)
                if batch_loss:
                    loss = batch_loss.loss([data[i] for i in batch], scored.outputs)
                    if torch.is_grad_enabled():
                        loss.backward()
                    own.loss += loss.item()
            own.tokens_computed += scored.tokens_computed
            columns = (scored.outputs[name].detach().cpu().split([len(x.targets) for x in targets]) for name in names)
            for i, *parts in zip(batch, *columns, strict=True):
                own.outputs[i] = dict(zip(names, map(torch.clone, parts), strict=True))  # a view would pickle its base
        return own
