"""`Datum`: the trainer's input, and its validation."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from sapwood.core.errors import InputError, PromptTooLongError
from sapwood.core.images import ImageToken
from sapwood.core.records import Ints
from sapwood.core.token_set import TokenSet
from sapwood.engine.model.base_model import Model

_CRITIC_INPUTS = ("old_values", "returns")
_LOGPROB_INPUTS = ("logprobs", "reference_logprobs", "old_logprobs")
LOSS_INPUTS = ("weights", "advantages", *_LOGPROB_INPUTS, *_CRITIC_INPUTS, "sequence_ratio_mask")


@dataclass(frozen=True)
class Datum:
    """A sequence, and the tokens to score in it. The caller does the shift, as in Tinker.

    The output at `model_input[positions[i]]` is scored against `target_tokens[i]`; by default every position is. Each
    other list has one entry per target. A target's log-prob is taken at `temperature` over its `allowed` set.
    """

    model_input: Sequence[int]
    target_tokens: Sequence[int]
    weights: Sequence[float] | None = None
    logprobs: Sequence[float] | None = None
    """The targets' log-probs under the policy that sampled them."""
    advantages: Sequence[float] | None = None
    reference_logprobs: Sequence[float] | None = None
    positions: Sequence[int] | None = None
    temperature: float = 1.0
    allowed: Sequence[Collection[int] | None] | None = None
    old_values: Sequence[float] | None = None
    returns: Sequence[float] | None = None
    loss_scale: float = 1.0
    """Multiplies this datum's loss."""
    sequence_ratio_mask: Sequence[float] | None = None
    """For `gspo`: 1 for the targets that count in the sequence's ratio, and 0 for the others. By default all do."""
    old_logprobs: Sequence[float] | None = None
    """For `loop.tis_cap`: the trainer's own log-probs of the targets before the batch's first optimizer step."""


@dataclass(frozen=True)
class Targets:
    """A checked datum. `tokens` stop at the last one that a scored position can see."""

    tokens: Ints
    positions: Ints
    targets: Ints
    temperature: float
    allowed: list[TokenSet | None]
    images: Mapping[int, ImageToken] = field(default_factory=dict)


def check_data(data: Sequence[Datum], model: Model) -> list[Targets]:
    checked = []
    for index, datum in enumerate(data):
        try:
            checked.append(_check(datum, model))
        except InputError as error:
            raise type(error)(f"datum {index}: {error}") from None
    return checked


def _check(datum: Datum, model: Model) -> Targets:
    tokens, images = model.prompt_array(datum.model_input, "model_input")
    targets = model.token_array(datum.target_tokens, "target_tokens")
    if len(tokens) > model.context:
        raise PromptTooLongError(f"it has {len(tokens)} tokens, and the model's context holds {model.context}")
    if not 0 < datum.temperature < np.inf:
        raise InputError(f"scoring needs a temperature above 0, not {datum.temperature}")
    for name in (*LOSS_INPUTS, "allowed", "model_input" if datum.positions is None else "positions"):
        values = getattr(datum, name)
        if values is not None and len(values) != len(targets):
            raise InputError(f"{name} has {len(values)} entries, and target_tokens has {len(targets)}")
        if values is not None and name in LOSS_INPUTS and not np.isfinite(values).all():
            raise InputError(f"{name} holds NaN or infinity")
    positions = np.arange(len(tokens)) if datum.positions is None else np.asarray(datum.positions, np.int64)
    if ((positions < 0) | (positions >= len(tokens))).any():
        raise InputError(f"positions must be from 0 to {len(tokens) - 1}")

    allowed = [None if ids is None else TokenSet.of(ids) for ids in datum.allowed or [None] * len(targets)]
    model.token_array([ids.largest for ids in allowed if ids is not None], "an allowed set")
    for target, ids in zip(targets, allowed, strict=True):
        if ids is not None and target not in ids:
            raise InputError(f"the target {target} is not in its allowed set")
    length = model.image_end(tokens, positions.max(initial=-1) + 1, images)
    return Targets(tokens[:length], positions, targets, datum.temperature, allowed, images)
