"""Takes a batch through the model piece by piece, within the token budget, and joins what the pieces gave."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sapwood.algorithms.losses import TokenBatch, TokenLoss, per_token
from sapwood.config.choice import LossChoice
from sapwood.core.errors import InputError
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.weights import Weights
from sapwood.engine.parallel.plan import Layout
from sapwood.engine.scoring.datum import LOSS_INPUTS, Datum, Targets, check_data


class Objective:
    def __init__(self, loss_fn: str | TokenLoss, options: Mapping[str, float] | None, data: Sequence[Datum]) -> None:
        if isinstance(loss_fn, str):
            self._loss_fn = LossChoice.parse({**(options or {}), "name": loss_fn}).bind()
        else:
            self._loss_fn = partial(loss_fn, **options or {})
        # Judged on all the data, so that a missing input fails the first piece, before any gradient is added.
        self._given = [name for name in LOSS_INPUTS if all(getattr(datum, name) is not None for datum in data)]
        if len({datum.sequence_ratio_mask is None for datum in data}) > 1:
            raise InputError("give sequence_ratio_mask in every datum, or in none")
        self.metrics: dict[str, float] = defaultdict(float)
        """What the loss has logged so far, summed over tokens."""

    def loss(self, piece: Sequence[Datum], logprobs: Tensor, outputs: Mapping[str, Tensor]) -> Tensor:
        """`outputs` are whatever else the forward pass gave, each [tokens]."""
        inputs = {
            name: logprobs.new_tensor(np.concatenate([getattr(datum, name) for datum in piece], dtype=np.float32))
            for name in self._given
        }
        owners = torch.from_numpy(np.repeat(np.arange(len(piece)), [len(datum.target_tokens) for datum in piece]))
        batch = TokenBatch(logprobs, owners.to(logprobs.device), {**inputs, **outputs})
        losses = per_token(self._loss_fn, batch)
        for name, values in batch.logged.items():
            self.metrics[name] += float(values.sum())
        return (losses * logprobs.new_tensor([datum.loss_scale for datum in piece])[batch.datum]).sum()


RETRIED_DEVICES = {"cuda"}
"""Those that report running out of memory. On a CPU, the system ends the process instead."""
_Share = tuple[dict[int, dict[str, Tensor]], float, int, dict[str, float]]
"""One process's outputs by datum, its loss, its count of tokens, and what its loss logged."""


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
    """With gradients enabled, each forward pass is followed by its backward."""

    model: Model
    layout: Layout
    weights: Weights
    objective: Objective | None
    entropy: bool
    value_head: Mapping[str, Tensor] | None

    @property
    def _names(self) -> list[str]:
        return ["logprobs", *["entropy"] * self.entropy, *["values"] * bool(self.value_head)]

    def run(self, data: Sequence[Datum], parameters: Sequence[Tensor]) -> ForwardOutput:
        shares = self.layout.peers.gather(self._until_it_fits(data, check_data(data, self.model), parameters))
        scores: dict[int, dict[str, Tensor]] = {}
        metrics = Counter[str]()
        for own, *_, logged in shares:
            scores |= own
            metrics.update(logged)
        found = {
            name: [scores[i][name] if i in scores else torch.empty(0) for i in range(len(data))] for name in self._names
        }
        total, computed = sum(share[1] for share in shares), sum(share[2] for share in shares)
        return ForwardOutput(
            found["logprobs"], total, computed, found.get("entropy"), found.get("values"), dict(metrics)
        )

    def _until_it_fits(self, data: Sequence[Datum], checked: Sequence[Targets], parameters: Sequence[Tensor]) -> _Share:
        """A try that runs out of memory has added a part of its gradient, so it begins again from what was pending."""
        can_fail = self.model.device.type in RETRIED_DEVICES and self.layout.passes_alone
        watched = parameters if can_fail and torch.is_grad_enabled() else ()
        pending = [None if x.grad is None else x.grad.clone() for x in watched]
        while True:
            try:
                return self._share(data, checked)
            except torch.OutOfMemoryError:
                if not (can_fail and self.model.halve_budget()):
                    raise
            for parameter, gradient in zip(watched, pending, strict=True):
                parameter.grad = None if gradient is None else gradient.clone()

    def _share(self, data: Sequence[Datum], checked: Sequence[Targets]) -> _Share:
        layout, objective, names = self.layout, self.objective, self._names
        own: dict[int, dict[str, Tensor]] = {}
        total, computed = 0.0, 0
        if objective:
            objective.metrics.clear()
        for piece in layout.pieces(checked):
            if not piece:
                layout.keep_pace(self.weights)
                continue
            targets = [checked[i] for i in piece]
            with layout.using(self.weights), self.model.fitting(max(len(datum.tokens) for datum in targets)):
                replay = self.weights.replay if torch.is_grad_enabled() and not self.model.recomputes else None
                scored = layout.score(targets, self.entropy, self.value_head, replay)
                if objective:
                    loss = objective.loss([data[i] for i in piece], scored.logprobs, scored.others)
                    if torch.is_grad_enabled():
                        loss.backward()
                    total += loss.item()
            computed += scored.tokens_computed
            sizes, outputs = [len(datum.targets) for datum in targets], {"logprobs": scored.logprobs, **scored.others}
            for i, *parts in zip(piece, *(outputs[name].detach().cpu().split(sizes) for name in names), strict=True):
                own[i] = dict(zip(names, map(torch.clone, parts), strict=True))  # a view would pickle its base
        return own, total, computed, dict(objective.metrics) if objective else {}
