"""Turns episodes with advantages into optimizer steps on a `TrainingClient`."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from random import Random
from statistics import fmean

import numpy as np
import torch

from sapwood.algorithms.advantages import Floats
from sapwood.algorithms.objective import divisors, loss_metrics, needs_every_action, total_loss
from sapwood.config.cluster import EngineConfig
from sapwood.config.sections import LoopConfig
from sapwood.config.warm_start import Phase
from sapwood.core.errors import GradientError
from sapwood.core.records import NOT_SAMPLED, AdamParams, Call, Episode, Group, Metrics, StepSignals, derive_seed
from sapwood.engine.model.weights import ProbeScores, Weights
from sapwood.engine.sampler.sampling_client import SamplingClient
from sapwood.engine.trainer.passes import ForwardOutput
from sapwood.engine.trainer.sync_probe import score_probe
from sapwood.engine.trainer.training_client import TrainingClient
from sapwood.text.datums import action_rewards, sampled_logprobs, scoring_datum, training_data

ADAM_EPS = 1e-8


@dataclass(frozen=True)
class _Substep:
    output: ForwardOutput
    tokens: int
    grad_norm: float
    gaps: Floats
    """How far the trainer's log-prob of each token is from the sampler's, where both had the same weights."""
    recomputed_gaps: Floats
    """Those for which the trainer didn't reuse the sampler's activations. The others would hide a fault in a mean."""


class TextLearner:
    """With `samples_elsewhere` (a cluster or a remote engine), a snapshot is bare weights and not a sampler.

    With a collocated `engine`, the trainer moves to the CPU during sampling.
    """

    def __init__(
        self,
        client: TrainingClient,
        phase_at: Callable[[int], Phase],
        max_new_tokens: int,
        seed: int,
        samples_elsewhere: bool = False,
        engine: EngineConfig | None = None,
        reuse_limit: Callable[[], int] = lambda: 0,
    ) -> None:
        """`reuse_limit` is asked once, before the first batch, for the bytes of activations to keep for an update."""
        self._reuse_limit = cache(reuse_limit)
        self._samples_elsewhere, self._offloads = samples_elsewhere, bool(engine and engine.collocated)
        self._has_half_precision_engine = bool(engine) and client.model.dtype.itemsize < 4
        self._is_probed = bool(engine and engine.max_probe_gap)
        self._probe: ProbeScores | None = None
        """Of the current weights, once it has been scored."""
        self._client = client
        self._phase_at = phase_at
        self._max_new_tokens = max_new_tokens
        self._seed = seed

    def snapshot(self, for_update: bool = False) -> SamplingClient | Weights:
        if self._samples_elsewhere:
            if self._is_probed and not self._probe:
                self._onload()
                self._probe = score_probe(self._client)
            self.offload()
            return replace(self._client.frozen_weights(), probe=self._probe)
        if for_update:
            return self._client.sampler_for_next_update(self._reuse_limit())
        return self._client.save_weights_and_get_sampling_client()

    def offload(self) -> None:
        if self._offloads:
            self._client.move_to(torch.device("cpu"))

    def _onload(self) -> None:
        if self._offloads:
            self._client.move_to(self._client.model.device)

    def start_from(self, folder: Path) -> None:
        self._probe = None
        self._client.start_from(folder)

    def save(self, folder: Path) -> None:
        self._client.save_state(folder)

    def load(self, folder: Path) -> None:
        self._probe = None
        self._client.load_state(folder)

    def add_reference_and_values(self, groups: Sequence[Group], step: int) -> list[Group]:
        config = self._phase_at(step).loop
        self._onload()
        calls = [call for group in groups for episode in group if episode.is_trained for call in episode.calls]
        references = iter(self._reference_logprobs(calls, config) if config.beta_kl else ())
        critic = self._client.forward(list(map(scoring_datum, calls))).values if config.has_critic else None
        remaining_values = iter(critic or ())

        def with_signals(episode: Episode) -> Episode:
            if not episode.is_trained:
                return episode
            calls, kl, values = episode.calls, None, None
            if config.beta_kl:
                calls = tuple(replace(call, reference_logprobs=tuple(next(references))) for call in calls)
                pairs = (zip(sampled_logprobs(call), call.reference_logprobs or (), strict=True) for call in calls)
                kl = tuple(sampled - reference for pair in pairs for sampled, reference in pair)
            if critic is not None:
                values = tuple(value for _ in calls for value in next(remaining_values).tolist())
            rewards = action_rewards(calls, episode.score.reward or 0.0)
            return replace(episode, calls=calls, signals=StepSignals(rewards, kl, values))

        return [tuple(map(with_signals, group)) for group in groups]

    def _reference_logprobs(self, calls: Sequence[Call], config: LoopConfig) -> list[list[float]]:
        # With importance weights the sampler is known to differ, and a KL loss would pull towards its errors.
        if self._client.version == 0 and not (self._tis_cap(config) and config.kl_mode == "loss"):
            # The policy is the reference. Scoring again would give only rounding error, which Adam would amplify.
            return list(map(sampled_logprobs, calls))
        output = self._client.forward(list(map(scoring_datum, calls)), reference=True)
        return [values.tolist() for values in output.logprobs]

    def _tis_cap(self, config: LoopConfig) -> float | None:
        return config.resolved_tis_cap(self._has_half_precision_engine)

    def update(self, groups: Sequence[Group], step: int, learning_rate: float, beta_kl: float) -> Metrics:
        phase = self._phase_at(step)
        config = phase.loop
        adam = AdamParams(
            learning_rate=learning_rate,
            eps=ADAM_EPS,
            weight_decay=config.weight_decay,
            grad_clip_norm=config.max_grad_norm,
        )
        kl_weight = beta_kl if config.kl_mode == "loss" else 0.0
        parts = list(self._minibatches(groups, config, step - phase.offset))
        old = self._old_logprobs(parts, config, kl_weight) if self._tis_cap(config) else {}
        done = [result for part in parts if (result := self._substep(part, config, adam, kl_weight, old))]
        logged: Counter[str] = Counter()
        for result in done:
            logged.update(result.output.metrics)
        tokens = sum(result.tokens for result in done)
        gaps, recomputed = (done[0].gaps, done[0].recomputed_gaps) if done else (np.empty(0), np.empty(0))
        return {
            **loss_metrics(logged, tokens),
            "loss": sum(result.output.loss for result in done) / len(done) if done else 0.0,
            "grad_norm": fmean(result.grad_norm for result in done) if done else 0.0,
            "logprob_gap": float(gaps.max()) if len(gaps) else None,
            "logprob_gap_mean": float(recomputed.mean()) if len(recomputed) else None,
            "float_bits": 8 * self._client.model.dtype.itemsize,
            "updates": sum(math.isfinite(result.grad_norm) for result in done),
            **_sampling_metrics([call for group in groups for episode in group for call in episode.calls]),
            "tokens_computed": sum(result.output.tokens_computed for result in done),
            "tokens_recomputed": sum(result.output.tokens_recomputed for result in done),
        }

    def _minibatches(self, groups: Sequence[Group], config: LoopConfig, step: int) -> Iterator[list[Episode]]:
        """Each optimizer step's episodes. Groups stay whole, so their advantages balance and they share prefixes."""
        trained = [episodes for group in groups if (episodes := [e for e in group if e.advantages])]
        count = config.num_substeps
        for epoch in range(config.epochs):
            order = Random(derive_seed(self._seed, "substeps", step, epoch)).sample(range(len(trained)), len(trained))
            for part in range(count):
                yield [episode for i in sorted(order[part::count]) for episode in trained[i]]

    def _old_logprobs(
        self, parts: Sequence[Sequence[Episode]], config: LoopConfig, kl_weight: float
    ) -> dict[int, list[float]]:
        """The trainer's log-probs, by the call's `id`, of what it will train on after its first optimizer step.

        Each substep is scored as the batch that it will be trained as, since rounding depends on the batch.
        """
        old: dict[int, list[float]] = {}
        needs_all = needs_every_action(config, bool(kl_weight), has_advantage=True)
        for part in parts[config.epochs == 1 : config.num_substeps]:
            pairs = [pair for episode in part for pair in training_data(episode, 1)]
            if pairs := [(call, datum) for call, datum in pairs if needs_all or any(datum.advantages or ())]:
                scores = self._client.forward([datum for _, datum in pairs]).logprobs
                old |= {id(call): own.tolist() for (call, _), own in zip(pairs, scores, strict=True)}
        return old

    def _substep(
        self,
        episodes: Sequence[Episode],
        config: LoopConfig,
        adam: AdamParams,
        kl_weight: float,
        old_logprobs: Mapping[int, list[float]],
    ) -> _Substep | None:
        lengths = [len(episode.advantages or ()) for episode in episodes]
        shares = divisors(config, lengths, self._max_new_tokens)
        pairs = [pair for e, share in zip(episodes, shares, strict=True) for pair in training_data(e, 1 / share)]
        moving = [(call, datum) for call, datum in pairs if any(datum.advantages or ())]
        # The KL term has no gradient until the weights have moved.
        if not needs_every_action(config, bool(kl_weight and self._client.version), bool(moving)):
            pairs = moving
        if not pairs:
            return None

        data = [replace(datum, old_logprobs=old_logprobs.get(id(call))) for call, datum in pairs]
        loss = total_loss(config, kl_weight, self._tis_cap(config))
        output = self._client.forward_backward(data, loss, entropy=bool(config.entropy_coef))
        gaps, recomputed = [np.empty(0)], [np.empty(0)]
        for (call, _), logprobs, reused in zip(pairs, output.logprobs, output.reused, strict=True):
            if call.version == self._client.version:
                gaps.append(np.abs(logprobs.numpy() - sampled_logprobs(call)))
                recomputed.append(gaps[-1][reused.numpy() == 0])
        self._probe = None
        try:
            norm = self._client.optim_step(adam)
        except GradientError:  # the loop stops the run after it has logged this step
            norm = math.nan
        return _Substep(output, sum(lengths), norm, np.concatenate(gaps), np.concatenate(recomputed))


def _sampling_metrics(calls: Sequence[Call]) -> Metrics:
    own = [call for call in calls if call.version != NOT_SAMPLED]
    logprobs = [value for call in own for value in sampled_logprobs(call)]
    return {
        "entropy": -fmean(logprobs) if logprobs else None,  # unbiased, and needs no pass over the vocabulary
        "cut_off": fmean(call.sample.stop_reason == "length" for call in own) if own else None,
        "tokens_sampled": sum(len(call.sample.tokens) for call in own),
        "tokens_total": sum(len(call.prompt) + len(call.sample.tokens) for call in calls),
    }
