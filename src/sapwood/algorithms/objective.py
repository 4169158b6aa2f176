"""The training objective: the policy loss plus its KL, entropy and value terms, and how it is normalised."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from sapwood.algorithms.losses import TokenBatch, TokenLoss, clipped_value_loss, kl_k3, per_token
from sapwood.config.sections import LoopConfig
from sapwood.core.records import Metrics

if TYPE_CHECKING:
    from torch import Tensor

_TIS_METRICS, _TIS_TOKENS = ("tis_weight", "tis_capped"), "tis_tokens"


def total_loss(config: LoopConfig, kl_weight: float, tis_cap: float | None = None) -> TokenLoss:
    policy_loss, has_critic = config.loss.bind(), config.has_critic

    def token_loss(batch: TokenBatch) -> Tensor:
        batch, weights = _importance_weighted(batch, tis_cap) if tis_cap else (batch, None)
        loss = per_token(policy_loss, batch)
        if kl_weight:
            loss = loss + kl_weight * kl_k3(batch)
        if weights is not None:  # the terms below are not expectations over the sampled token
            loss = loss * weights
        if config.entropy_coef:
            loss = loss - config.entropy_coef * batch.entropy
        if has_critic:
            loss = loss.add(clipped_value_loss(batch, config.value_clip), alpha=config.value_coef)
        return loss

    return token_loss


def _importance_weighted(batch: TokenBatch, cap: float) -> tuple[TokenBatch, Tensor]:
    """Truncated importance sampling: the batch as if the trainer had sampled it, and the weights that make it so.

    A batch has no `old_logprobs` if no optimizer step has been taken on it, since they then equal the current ones.
    """
    old = batch.inputs.get("old_logprobs", batch.logprobs.detach())
    ratio = (old - batch.sampled_logprobs).exp()
    weights = ratio.clamp(max=cap)
    for name, values in zip((*_TIS_METRICS, _TIS_TOKENS), (weights, ratio > cap, old.new_ones(len(old))), strict=True):
        batch.log(name, values)
    return replace(batch, inputs={**batch.inputs, "logprobs": old}), weights


def divisors(config: LoopConfig, lengths: Sequence[int], longest: int) -> list[int]:
    """The divisor of each episode's summed loss. `lengths` are the episodes' numbers of actions."""
    return {
        "token_mean": [sum(lengths)] * len(lengths),
        "sequence_mean": [len(lengths) * length for length in lengths],
        "constant_length": [len(lengths) * longest] * len(lengths),
    }[config.aggregation]


def needs_every_action(config: LoopConfig, kl_has_gradient: bool, has_advantage: bool) -> bool:
    """Whether zero-advantage actions must be trained on. If not they are skipped, but still count in the divisors."""
    if kl_has_gradient or config.entropy_coef or config.has_critic:
        return True
    skipped = config.loss.traits.skips_without_advantage
    return has_advantage if skipped == "batch" else skipped is None


def loss_metrics(totals: Mapping[str, float], actions: int) -> Metrics:
    """The means of what the losses logged. Importance weights are known only for the actions that were not skipped."""
    own, rest = ("clip_fraction", "value_loss"), dict(totals)
    weighted = rest.pop(_TIS_TOKENS, 0)
    of_weights: Metrics = {name: rest.pop(name) / weighted for name in _TIS_METRICS if weighted}
    return {**{name if name in own else f"loss_{name}": total / actions for name, total in rest.items()}, **of_weights}
