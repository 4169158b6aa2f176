"""Verifies that a server samples with the weights that it was sent, by comparing log-probs of a fixed text."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sapwood.core.errors import InputError, SapwoodError
from sapwood.engine.model.vocabulary import Vocabulary
from sapwood.engine.model.weights import ProbeScores, Weights
from sapwood.engine.remote.servers import EngineServer, GenerateRequest

log = logging.getLogger(__name__)

_SAMPLED_TOKENS = 16

EXACT_GAP = 0.002
"""The limit where both sides have shown that they compute in fp32."""
ROUNDING_GAP = 0.15
"""The limit in half precision, unless the first sync's gap was over a third of it."""
FIRST_GAP, FIRST_GAP_IF_QUANTISED = 0.3, 1.0
"""The limits while the server's precision is unknown."""
_EXACT_CHANGE, _ROUNDED_CHANGE = 1e-4, 0.002
"""An update that moves the trainer's scores by more than this can't leave every bit of the server's as it was."""


def median_gap(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """A median, since rounding sends some tokens to other experts. Below -10, rounding grows with the log-prob."""
    expected = np.array(ours, float)
    return float(np.median(np.abs(expected - np.array(theirs, float)) / np.maximum(1, -expected / 10)))


def _limit_after(gap: float, probe: ProbeScores) -> float:
    """The limit for a server that has shown this gap on the same weights."""
    return EXACT_GAP if not probe.is_half_precision and gap <= EXACT_GAP / 10 else max(ROUNDING_GAP, 3 * gap)


@dataclass(frozen=True)
class _Sync:
    key: tuple[str, int]
    trainer: Sequence[float]
    server: Sequence[float]


class SyncVerifier:
    """No route says reliably how precisely a server computes, so the first sync's gap sets the limit for the others."""

    def __init__(self, server: EngineServer, vocabulary: Vocabulary, max_gap: float | Literal["auto"]) -> None:
        self._server, self._vocabulary = server, vocabulary
        self._limit = None if max_gap == "auto" else max_gap
        self._last_change: _Sync | None = None
        self._first_limit: float | None = None
        """Set if the server agreed with the trainer before it was sent anything."""

    def _fitted(self, probe: ProbeScores) -> tuple[Sequence[int], int]:
        """As much of the probe as fits the server's context, and how many tokens to sample after it."""
        room = self._vocabulary.context - 1  # vLLM samples a token even to score
        count = min(_SAMPLED_TOKENS, room // 2)
        return probe.tokens[: room - count], count

    async def before_loading(self, probe: ProbeScores) -> None:
        """Without this, a first load that damages the server's weights a little would pass for its rounding."""
        if not self._last_change:
            scores = await self._server.score(self._fitted(probe)[0], None)
            gap = median_gap(probe.logprobs[: len(scores)], scores)
            self._first_limit = _limit_after(gap, probe) if gap <= ROUNDING_GAP / 3 else None

    async def verify(self, weights: Weights, probe: ProbeScores, adapter: str | None) -> None:
        prompt, count = self._fitted(probe)
        # Sampling reads the prefix cache, which holds the probe from the last sync. Scoring computes it all again.
        sampled = await self._server.generate(GenerateRequest(prompt, count, 1.0, adapter=adapter))
        scores = await self._server.score([*prompt, *(token.id for token in sampled)], adapter)
        sync = _Sync(weights.key, probe.logprobs[: len(prompt) - 1], scores[: len(prompt) - 1])
        gap, last = median_gap(sync.trainer, sync.server), self._last_change
        limit = self._limit or self._first_limit or (FIRST_GAP_IF_QUANTISED if probe.is_quantised else FIRST_GAP)
        is_unchanged = last is not None and last.server == sync.server and last.key[0] == weights.name
        if last and is_unchanged:
            change = median_gap(last.trainer, sync.trainer)
            if change > (_EXACT_CHANGE if limit <= EXACT_GAP else _ROUNDED_CHANGE):
                raise SapwoodError(
                    f"{self._server.name} accepted version {weights.version} of the weights, but loaded nothing: it "
                    f"scores a test text exactly as with version {last.key[1]}, while the trainer's log-probs moved "
                    f"by {change:.2g}. {_loading_advice(weights)}"
                )
        if not gap <= limit:
            raise self._mismatch(weights, gap, limit)
        if sampled and not (stale := median_gap(scores[-len(sampled) :], [x.logprob for x in sampled])) <= 2 * limit:
            raise SapwoodError(
                f"{self._server.name} kept the prefix cache of other weights: after loading version {weights.version}, "
                f"it samples with log-probs that are {stale:.2g} from its own scores of the same tokens. Restart it, "
                "with its prefix cache off if this happens again."
            )
        if not self._limit:
            self._calibrate(gap, probe)
        self._last_change = last if is_unchanged else sync
        log.debug("%s has version %d, with a probe gap of %.2g.", self._server.name, weights.version, gap)

    def _calibrate(self, gap: float, probe: ProbeScores) -> None:
        self._limit = _limit_after(gap, probe)
        if not probe.is_half_precision and gap > EXACT_GAP:
            log.warning(
                "%s is %.2g from the trainer in a typical log-prob, which is more than fp32 rounding. If it runs in "
                "half precision or is quantised, loop.tis_cap=2 corrects for that. Otherwise it has other weights.",
                *(self._server.name, gap),
            )

    def _mismatch(self, weights: Weights, gap: float, limit: float) -> SapwoodError:
        found = (
            f"{self._server.name} doesn't compute what the trainer does with version {weights.version} of the weights: "
            f"their log-probs of a test text differ by a median of {gap:.2g}, and the limit is {limit:.2g}."
        )
        override = "If the gap is expected, as from a quantised server, raise engine.max_probe_gap."
        if np.isnan(gap):
            return SapwoodError(f"{found} One of them gives NaN: the weights have diverged, or overflow its dtype.")
        if self._last_change:
            cause = f"They agreed at version {self._last_change.key[1]}, so it has loaded only part of the update."
            return SapwoodError(f"{found} {cause} {_loading_advice(weights)} {override}")
        if self._first_limit:
            cause = "They agreed before it was sent any, so loading has damaged its own."
            return SapwoodError(f"{found} {cause} {_loading_advice(weights)} {override}")
        cause = f"It must be started on {self._vocabulary.name}, and restarted after a run that trained all weights."
        return InputError(f"{found} {cause} If it was, it didn't load all that it was sent. {override}")


def _loading_advice(weights: Weights) -> str:
    if weights.lora:
        return (
            "Its log may name layers of the adapter that it skipped: it must accept LoRA on each one that is trained."
        )
    return "Its log may name tensors that it skipped, or it keeps old copies of some. If so, train an adapter."
