"""The records that every layer shares: sampling parameters, samples and episodes."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from sapwood.core.completion import Thought, answer_of
from sapwood.core.errors import InputError
from sapwood.core.score import Failure as Failure, Score as Score
from sapwood.core.token_set import TokenSet

if TYPE_CHECKING:
    from torch import Tensor

Ints = NDArray[np.int64]
Items = TypeVar("Items", bound=Sequence[Any])
Message = Mapping[str, Any]
Metrics = dict[str, float | None]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""The names that servers, data sets and templates have for a message's reasoning."""
NOT_SAMPLED = -1
"""The `version` of a call whose reply the policy didn't write: an answer, or a teacher's sample."""
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""For constrained JSON. Free whitespace would spend samples and gradient on choices that mean nothing."""


def derive_seed(*parts: int | str) -> int:
    """An independent seed for each distinct `parts`. No random state is carried between steps, so none is saved."""
    return seed_of_text(repr(parts))


def seed_of_text(text: str) -> int:
    """`derive_seed(*parts)`, for a caller that can write `repr(parts)` faster itself."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "big")


@dataclass(frozen=True)
class Share:
    """The share of some work that rank `index` of `count` processes does."""

    index: int = 0
    count: int = 1

    def of(self, items: Items) -> Items:
        """This rank's contiguous slice of `items`. Slices are as even as possible, and some may be empty."""
        start, stop = (-(-len(items) * index // self.count) for index in (self.index, self.index + 1))
        return cast(Items, items[start:stop])


WHOLE = Share()


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to sample one completion. Nothing is taken from a model's `generation_config.json` but its EOS ids.

    Temperature 0 is greedy. `stop` adds strings or token ids to the EOS ids; an empty `stop` ignores even those.
    At most one of `choices`, `regex`, `json_schema` and `grammar` (llguidance's Lark) constrains the text.
    """

    max_tokens: int = 256
    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0
    stop: str | Sequence[str | int] | None = None
    seed: int | None = None
    choices: Sequence[str] | None = None
    regex: str | None = None
    json_schema: Mapping[str, Any] | None = None
    grammar: str | None = None
    end_token: int | None = None
    """The token that ends a constrained text. By default the model's first EOS id."""
    thought: Thought | None = None

    def __post_init__(self) -> None:
        for name in ("max_tokens", "top_k"):
            if not isinstance(getattr(self, name), Integral):
                raise InputError(f"{name} must be a whole number, not {getattr(self, name)!r}")
        if not isinstance(self.stop, Sequence | None):
            raise InputError(f"stop must be a string, or a list of strings and token ids, not {self.stop!r}")
        if self.max_tokens < 1:
            raise InputError(f"max_tokens must be at least 1, not {self.max_tokens}")
        if not 0 <= self.temperature <= 1e6:
            raise InputError(f"temperature must be from 0 to a million, not {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p}")
        if sum(rule is not None for rule in (self.choices, self.regex, self.json_schema, self.grammar)) > 1:
            raise InputError("give only one of choices, regex, json_schema and grammar")
        if self.choices is not None and (isinstance(self.choices, str) or not self.choices):
            raise InputError("choices must be a list of at least one string")
        if "" in self.stops:
            raise InputError("a stop string can't be empty")

    @property
    def stops(self) -> tuple[str | int, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())


@dataclass(frozen=True)
class Sample:
    """One completion. `tokens` include whatever stopped it, and `text` doesn't.

    Each log-prob is under the distribution that the token was sampled from: after temperature, over its `allowed`
    set, where None is the whole vocabulary.
    """

    tokens: tuple[int, ...]
    logprobs: tuple[float, ...]
    allowed: tuple[TokenSet | None, ...]
    text: str
    stop_reason: Literal["stop", "length"]

    @property
    def answer(self) -> str:
        """The text without any thinking."""
        return answer_of(self.text)


@dataclass(frozen=True)
class Token:
    """One token of a completion that is still in progress."""

    id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest ids at its position, with their log-probs."""


@dataclass(frozen=True)
class Watcher:
    """A streaming callback: `on_token` gets each token as it is sampled, with up to `top` alternatives."""

    on_token: Callable[[Token], None]
    top: int = 0


@dataclass(frozen=True)
class Call:
    """One request to the policy and its completion, exactly as the sampler saw them."""

    messages: tuple[Message, ...]
    prompt: tuple[int, ...]
    sample: Sample
    temperature: float
    version: int
    reference_logprobs: tuple[float, ...] | None = None
    """The reference model's log-probs at the `free` positions."""
    reward: float = 0.0
    """The reward for this turn alone. It is included in the episode's reward."""
    widths: tuple[int, ...] = ()
    """Each sampled token's length in characters, so that a log can be coloured by token without the tokenizer."""
    choices: tuple[str, ...] | None = None
    """What the reply was constrained to, for an evaluation's results by class."""
    hinted_prompt: tuple[int, ...] | None = None
    """The prompt as a teacher sees it, where that has a hint."""
    teacher_logprobs: tuple[float, ...] = ()
    """At the `free` positions."""

    @property
    def free(self) -> list[int]:
        """The positions in the sample where more than one token was allowed. Forced tokens carry no loss."""
        return [i for i, allowed in enumerate(self.sample.allowed) if allowed is None or len(allowed) > 1]


@dataclass(frozen=True)
class StepSignals:
    """What advantages are computed from, with an entry for each action: a sampled token, or a chunk of controls."""

    rewards: tuple[float, ...]
    kl: tuple[float, ...] | None = None
    """Sampled minus reference log-prob."""
    values: tuple[float, ...] | None = None
    final_value: float = 0.0
    """The bootstrap value after the last action: 0 at termination, and the critic's estimate at truncation."""


@dataclass(frozen=True, eq=False)
class UnfinishedEpisode:
    """A simulator episode that continues in the next batch. Its seed and actions are enough to restore it."""

    row: int
    seed: int
    actions: Tensor
    reward: float
    steps: int
    success: bool


@dataclass(frozen=True, eq=False)
class Trajectory:
    """An action policy's rollout. Each tensor's first dimension counts decisions: one chunk of actions each."""

    observations: Mapping[str, Tensor]
    actions: Tensor
    """[decisions, chunk, action size]"""
    taken: Tensor
    """[decisions, chunk]. False for the rest of a chunk once the episode has ended."""
    logprobs: Tensor
    """[decisions], of the actions taken."""
    rewards: tuple[float, ...]
    final: Mapping[str, Tensor] | None = None
    """The observation after the last decision, for bootstrapping. None if the episode terminated."""
    unfinished: UnfinishedEpisode | None = None
    is_imagined: bool = False
    """Whether the rollout ran in a world model."""


@dataclass(frozen=True)
class Episode:
    """One rollout of a task. The learner adds `signals`, and the loop then `advantages` and the critic's `returns`."""

    task: int
    score: Score
    calls: tuple[Call, ...] = ()
    masked: bool = False
    """Logged, but neither trained on nor part of its group's baseline."""
    signals: StepSignals | None = None
    advantages: tuple[float, ...] | None = None
    returns: tuple[float, ...] | None = None
    role: str | None = None
    """The name of an extra role in a multi-agent episode. It is trained on, but left out of the reported reward."""
    trajectory: Trajectory | None = None
    is_reported: bool = True
    """False for a demonstration, an imagined episode, or a part of one that has yet to end. Those are not logged."""
    gif: bytes | None = None
    staleness: int = 0
    """How many steps the weights that sampled this episode are behind those that train on it."""
    answer: Any = None
    """The task's expected answer, for the rollout log."""
    instruction: str | None = None
    """What a simulator asked for in words, at the episode's first decision."""

    @property
    def is_trained(self) -> bool:
        return self.score.reward is not None and not self.masked

    @property
    def cut_off(self) -> bool:
        return any(call.sample.stop_reason == "length" for call in self.calls)

    @property
    def kl(self) -> float | None:
        return None if self.signals is None or self.signals.kl is None else float(sum(self.signals.kl))

    @property
    def teacher_kl(self) -> list[float]:
        """For each action, the sampled minus the teacher's log-prob."""
        pairs = ((call, pair) for call in self.calls for pair in zip(call.free, call.teacher_logprobs, strict=True))
        return [call.sample.logprobs[i] - taught for call, (i, taught) in pairs]

    def with_metrics(self, **metrics: float) -> Episode:
        return replace(self, score=replace(self.score, metrics={**self.score.metrics, **metrics}))


Group = tuple[Episode, ...]
"""Episodes of one task from one start state."""


@dataclass(frozen=True, kw_only=True)
class AdamParams:
    """AdamW's settings for one step. A `grad_clip_norm` of 0 turns clipping off."""

    learning_rate: float = 1e-4
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-12
    weight_decay: float = 0.0
    grad_clip_norm: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 <= value < (1 if name.startswith("beta") else math.inf) or (name == "eps" and value == 0):
                raise InputError(f"{name} can't be {value}")
