"""Trains a policy on its decisions, in epochs of minibatches. A minibatch is one optimizer step."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from statistics import fmean

import torch
from torch import Tensor

from sapwood.algorithms.losses import TokenBatch, TokenLoss
from sapwood.algorithms.objective import loss_metrics
from sapwood.config.sections import LoopConfig
from sapwood.control.decisions import Decisions, Scorer
from sapwood.control.optimizer import FlatAdam
from sapwood.core.records import Metrics, derive_seed


@dataclass(frozen=True)
class MinibatchTrainer:
    scorer: Scorer
    adam: FlatAdam
    config: LoopConfig

    def run(
        self, decisions: Decisions, inputs: dict[str, Tensor], rows: Tensor, loss_fn: TokenLoss, lr: float, seed: int
    ) -> Metrics:
        """Trains on `rows`. `inputs` holds the loss's inputs, and `scale`: each row's weight in the loss."""
        parts, ranks = min(self.config.num_substeps, len(rows)), self.scorer.ranks
        inputs = inputs | {"scale": inputs["scale"] * parts}
        batches: list[tuple[int, TokenBatch]] = []
        losses, norms, imitating = [], [], None
        if self.config.advantage.traits.imitates:
            imitating = torch.Generator(self.scorer.device).manual_seed(derive_seed(seed, ranks.share.index))
        for number, (chosen, given) in enumerate(self._minibatches(inputs, rows, parts, seed)):
            for batch, loss in self._accumulate(decisions, chosen, given, loss_fn, imitating):
                batches.append((number, batch))
                losses.append(loss)
            norms.append(self.adam.step(lr))

        names = dict.fromkeys(name for _, batch in batches for name in batch.logged)
        own_logged = {name: _total([batch.logged[name] for _, batch in batches]) for name in names}
        entropy = _total([batch.entropy.detach() for number, batch in batches if number < parts])
        firsts = [batch.logprobs - batch.sampled_logprobs for number, batch in batches if not number]
        own_gaps = torch.cat(firsts).abs().tolist() if firsts else []
        own = own_logged, _total([loss[None] for loss in losses]), entropy, own_gaps
        all_logged, all_losses, entropies, gaps = zip(*ranks.gather(own), strict=True)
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
        self, inputs: dict[str, Tensor], rows: Tensor, parts: int, seed: int
    ) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        """Each one's rows, and the loss's inputs for them."""
        generator = torch.Generator().manual_seed(seed)
        for _ in range(self.config.epochs):
            order = rows[torch.randperm(len(rows), generator=generator)]
            columns = (column[order].tensor_split(parts) for column in inputs.values())
            for chosen, *given in zip(order.tensor_split(parts), *columns, strict=True):
                yield chosen, dict(zip(inputs, given, strict=True))

    def _accumulate(
        self,
        decisions: Decisions,
        rows: Tensor,
        inputs: dict[str, Tensor],
        loss_fn: TokenLoss,
        imitating: torch.Generator | None,
    ) -> Iterator[tuple[TokenBatch, Tensor]]:
        """Adds up the gradient of this rank's share of a minibatch. Yields each micro-batch with its loss."""
        for part in self.scorer.micro_batches(len(rows)):
            size = len(range(len(rows))[part])
            if not (size or self.scorer.is_sharded):
                continue
            own, given = rows, inputs
            if size < len(rows):  # with no rows, a sharded rank repeats the first at no weight
                part = part if size else slice(1)
                own, given = rows[part], {name: column[part] for name, column in inputs.items()}
            scores = self.scorer.score(decisions[own], imitating)
            given = given | {"entropy": scores.entropy} | ({} if scores.values is None else {"values": scores.values})
            batch = TokenBatch(scores.logprobs, torch.arange(len(own), device=own.device), given)
            loss = loss_fn(batch) @ given["scale"]
            self.adam.accumulate(loss if size else loss * 0)
            if size:
                yield batch, loss.detach()


def _total(tensors: list[Tensor]) -> float:
    return torch.cat(tensors).sum().item() if tensors else 0.0
