"""`RewardCall`: one call of a reward function in its own form, and the scores that are read from its result."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from sapwood.core.reward_form import RewardForm
from sapwood.core.score import Score, joined
from sapwood.rewards.arguments import episode_arguments, group_arguments
from sapwood.rewards.rollout import Scored

_READ_AS_MESSAGE = re.compile("string indices must be integers|'str' object has no attribute 'get'")


class Skipped(Score):
    """A group function's None: in a weighted sum, that function doesn't apply to this episode."""


class RewardCall:
    """`episodes` is a whole group for a function of the group form, and one episode for any other."""

    def __init__(self, form: RewardForm, episodes: Sequence[Scored]) -> None:
        self._form, self._episodes = form, episodes
        self._metrics: dict[str, list[float]] = {}
        self._extras: dict[str, list[object]] = {}

    def run(self, function: Callable[..., Any], options: Mapping[str, Any]) -> list[Score]:
        """Calls a function that is not async, in this process."""
        return self.scores(self.start(function, options))

    def start(self, function: Callable[..., Any], options: Mapping[str, Any]) -> object:
        """The function's result, which may be awaitable."""
        form = self._form
        if form.kind == "positional":
            return function(*self._episodes[0], **options)
        if form.kind == "named":
            offered = episode_arguments(form, self._episodes[0])
        else:
            offered = group_arguments(form, self._episodes)
            offered |= {"log_metric": self._log_metric, "log_extra": self._log_extra}
        taken = (offered.keys() if form.has_kwargs else form.parameters.keys() & offered.keys()) - form.filled
        return function(**{name: x for name, x in offered.items() if name in taken} | dict(options))

    def scores(self, result: object) -> list[Score]:
        if self._form.kind != "group":
            return [self._read(result)]
        results = self._one_each(result, "a reward that takes a group must return")
        extras = {name: self._one_each(x, f"log_extra({name!r}) must be given") for name, x in self._extras.items()}
        logged, scores = {name: fmean(values) for name, values in self._metrics.items()}, []
        for place, each in enumerate(results):
            score = self._read(each)
            notes = (f"{name}: {values[place]}" for name, values in extras.items())
            score = Score.of(replace(score, metrics={**logged, **score.metrics}, detail=joined(score.detail, *notes)))
            is_skipped = score.reward is None and not isinstance(each, Score)
            scores.append(Skipped(**vars(score)) if is_skipped else score)
        return scores

    def hint(self, error: Exception) -> str:
        """For a function that was written for chats, and was given text."""
        if self._form.kind == "positional" or not _READ_AS_MESSAGE.search(str(error)):
            return ""
        return (
            "A prompt that is plain text gives a completion that is text, as in TRL. For messages, set env.system, "
            "or annotate the parameter: `completions: list[list[dict]]`, or `completion: list[dict]`."
        )

    def _read(self, result: object) -> Score:
        """verl's name for the reward is `score`."""
        if self._form.kind != "positional" and isinstance(result, Mapping) and "score" in result:
            is_verl = not self._form.parameters.keys().isdisjoint(("solution_str", "solution_strs"))
            if is_verl or "reward" not in result:
                result = Score(result["score"], {name: x for name, x in result.items() if name != "score"})
        return Score.of(result)

    def _one_each(self, values: Any, demand: str) -> list[object]:
        demand += f" one value for each of the {len(self._episodes)} completions"
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
            raise TypeError(f"{demand}, as a list or an array, not {values!r:.100}")
        if len(values := list(values)) != len(self._episodes):
            raise ValueError(f"{demand}, not {len(values)}")
        return values

    def _log_metric(self, name: str, value: float) -> None:
        self._metrics.setdefault(name, []).append(float(value))

    def _log_extra(self, column: str, values: Iterable[object]) -> None:
        self._extras.setdefault(column, []).extend(values)
