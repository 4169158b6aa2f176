"""Policy losses. Each maps a batch of tokens to one loss per token; the caller sums and normalises.

Only tensor methods are used, so a config can be checked against these signatures without importing torch.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from sapwood.core.errors import InputError
from sapwood.core.traits import Traits

if TYPE_CHECKING:
    from torch import Tensor

MAX_LOG_RATIO = 20.0
"""Log-ratios are clamped to this before `exp`, which keeps losses and gradients finite."""


def _input(name: str, source: str = "in every datum") -> Tensor:
    """A `TokenBatch` property that reads one input. If that is missing, the error names its `source`."""

    def read(batch: TokenBatch) -> Tensor:
        if name not in batch.inputs:
            raise InputError(f"this loss needs `{name}` {source}")
        return batch.inputs[name]

    return property(read)  # type: ignore[return-value]


@dataclass(frozen=True)
class TokenBatch:
    """The scored tokens of some whole datums, concatenated. Every tensor is [tokens]."""

    logprobs: Tensor
    """Log-probs under the weights being trained. The gradient flows through these."""
    datum: Tensor
    """Which datum each token is from, counted from 0 within this batch."""
    inputs: Mapping[str, Tensor]
    logged: dict[str, Tensor] = field(default_factory=dict)

    def log(self, name: str, values: Tensor) -> None:
        """Reports a value per token. The loop logs its mean as the metric `loss_NAME`."""
        self.logged[name] = values.detach()

    sampled_logprobs = _input("logprobs")
    """The sampler's. With `loop.tis_cap` they are the trainer's own, from before the update."""
    reference_logprobs = _input("reference_logprobs")
    """The loop supplies these when `beta_kl` is above 0."""
    advantages = _input("advantages")
    weights = _input("weights")
    entropy = _input("entropy", "from a pass with entropy=True, which loop.entropy_coef turns on")
    """The entropy of the distribution that each token is scored under."""
    values = _input("values", "from a value head")
    old_values = _input("old_values")
    """The value head's estimates when the batch was collected."""
    returns = _input("returns")
    """The value head's targets."""

    @property
    def ratio(self) -> Tensor:
        return (self.logprobs - self.sampled_logprobs).clamp(max=MAX_LOG_RATIO).exp()


TokenLoss = Callable[[TokenBatch], "Tensor"]
Low = Annotated[float, Field(ge=0, le=1)]
High = Annotated[float, Field(ge=1)]


def per_token(loss_fn: TokenLoss, batch: TokenBatch) -> Tensor:
    """Calls a loss and checks its shape. A loss that reduced its batch would depend on the micro-batch split."""
    loss = loss_fn(batch)
    if getattr(loss, "shape", None) != batch.logprobs.shape:
        raise InputError("a loss must return a tensor with one value per token, which Sapwood then sums")
    return loss


@Traits(skips_without_advantage="action", on_policy_only=True)
def cross_entropy(batch: TokenBatch) -> Tensor:
    """Weighted negative log-likelihood. The loop sets the weights to the advantages, which makes it REINFORCE."""
    return -batch.weights * batch.logprobs


@Traits(skips_without_advantage="action")
def importance_sampling(batch: TokenBatch) -> Tensor:
    """The policy gradient, corrected for a sampler that differs from the learner."""
    return -batch.ratio * batch.advantages


@Traits(skips_without_advantage="action")
def ppo(
    batch: TokenBatch,
    *,
    clip_low_threshold: Low = 0.8,
    clip_high_threshold: High = 1.2,
    dual_clip: Annotated[float, Field(gt=1)] | None = None,
) -> Tensor:
    """Schulman et al. 2017, "Proximal Policy Optimization Algorithms". `dual_clip` is from Ye et al. 2020."""
    return _clipped(batch, batch.ratio, clip_low_threshold, clip_high_threshold, dual_clip)


@Traits(skips_without_advantage="action", per_sequence=True)
def gspo(batch: TokenBatch, *, clip_low_threshold: Low = 1 - 3e-4, clip_high_threshold: High = 1 + 4e-4) -> Tensor:
    """Zheng et al. 2025, "Group Sequence Policy Optimization": PPO on the geometric mean of a reply's ratios."""
    log_ratio = (batch.logprobs - batch.sampled_logprobs).detach()
    mask = batch.inputs.get("sequence_ratio_mask", log_ratio.new_ones(len(log_ratio)))
    zeros = log_ratio.new_zeros(len(log_ratio))  # a place for each datum at least; counting them would make a GPU wait
    means = zeros.index_add(0, batch.datum, log_ratio * mask) / zeros.index_add(0, batch.datum, mask).clamp(min=1e-9)
    ratio = (means[batch.datum].clamp(max=MAX_LOG_RATIO) + (batch.logprobs - batch.logprobs.detach())).exp()
    return _clipped(batch, ratio, clip_low_threshold, clip_high_threshold, None)


def _clipped(batch: TokenBatch, ratio: Tensor, low: float, high: float, dual: float | None) -> Tensor:
    """min(r A, clip(r) A), written as the bound that applies on each side."""
    bounded = ratio.clamp(max=high).where(batch.advantages > 0, ratio.clamp(min=low, max=dual))
    batch.log("clip_fraction", (bounded != ratio) & (batch.advantages != 0))
    return -bounded * batch.advantages


@Traits(skips_without_advantage="action")
def cispo(batch: TokenBatch, *, clip_low_threshold: Low = 0.0, clip_high_threshold: High = 4.0) -> Tensor:
    """MiniMax 2025, "MiniMax-M1": the clipped ratio is a detached weight, so no token loses its gradient."""
    ratio = batch.ratio.detach()
    weight = ratio.clamp(clip_low_threshold, clip_high_threshold)
    batch.log("clip_fraction", (weight != ratio) & (batch.advantages != 0))
    return -weight * batch.advantages * batch.logprobs


@Traits(skips_without_advantage="batch", on_policy_only=True)
def dro(batch: TokenBatch, *, beta: Annotated[float, Field(ge=0)] = 0.05) -> Tensor:
    """Direct reward optimisation, Richemond et al. 2024, in the per-token form that Tinker gives it.

    In a batch with no nonzero advantage, the penalty is only rounding error or a pull back from earlier substeps.
    """
    return -batch.logprobs * batch.advantages + beta / 2 * (batch.logprobs - batch.sampled_logprobs) ** 2


def clipped_value_loss(batch: TokenBatch, clip: float | None) -> Tensor:
    """PPO's value loss: half the larger squared error of the value and of the value clipped to old value +/- `clip`."""
    error = batch.values - batch.returns
    if clip is not None:
        near = batch.values.clamp(batch.old_values - clip, batch.old_values + clip) - batch.returns
        error = error.where(error.abs() >= near.abs(), near)
    loss = error * error * 0.5
    batch.log("value_loss", loss)
    return loss


def kl_k3(batch: TokenBatch) -> Tensor:
    """The k3 estimate of KL(policy, reference), which is never negative."""
    log_ratio = (batch.reference_logprobs - batch.logprobs).clamp(max=MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio
