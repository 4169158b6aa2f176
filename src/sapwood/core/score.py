"""`Score`: an episode's outcome, and how it is read from what a reward function or an episode returns."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

Failure = Literal["unscored", "timeout", "too_long", "error", "floored"]


@dataclass(frozen=True)
class Score:
    """An episode's outcome. With no `reward` it is left out of training; `failure` and `detail` then say why.

    With a reward, `detail` has any text that came with it. A "floored" episode failed because of what the model said,
    and is trained on with a low reward.
    """

    reward: float | None
    metrics: Mapping[str, float] = field(default_factory=dict)
    failure: Failure | None = None
    detail: str = ""

    @classmethod
    def of(cls, result: object) -> Score:
        """Converts the return value of a reward function or an episode: a number, None, a dict or a `Score`."""
        if isinstance(result, Score):
            given = result
        elif not isinstance(result, Mapping):
            given = cls(result)  # type: ignore[arg-type]
        elif "reward" in result:
            given = cls(result["reward"], {name: value for name, value in result.items() if name != "reward"})
        else:
            raise TypeError(f"a reward given as a dict needs the key 'reward', and this has {list(result)}")
        if given.failure not in (None, *get_args(Failure)):
            raise TypeError(f"a Score's failure is one of {', '.join(get_args(Failure))}, not {given.failure!r}")
        reward = _finite("reward", given.reward)
        numbers = {str(name): _finite(name, x) for name, x in given.metrics.items() if x is None or _is_number(x)}
        notes = [f"{name}: {value}" for name, value in given.metrics.items() if str(name) not in numbers]
        if reward is None and not given.failure:
            cause = str(given.detail) or f"the reward was {given.reward}"
            return cls(None, failure="unscored", detail=joined(cause, *notes))
        metrics = {name: value for name, value in numbers.items() if value is not None}
        return cls(reward, metrics, given.failure, joined(str(given.detail), *notes))


def joined(*details: str) -> str:
    return "\n".join(filter(None, details))


def _is_number(value: Any) -> bool:
    """An array or a tensor is one if it holds just one."""
    if hasattr(value, "item") and hasattr(value, "shape"):
        return math.prod(value.shape) == 1 and _is_number(value.item())
    return hasattr(value, "__float__")


def _finite(name: object, value: Any) -> float | None:
    if value is None:
        return None
    if not _is_number(value):
        many = isinstance(value, list | tuple) or hasattr(value, "shape")
        hint = ". A function that returns one for each of a group takes (completions, **kwargs)" if many else ""
        raise TypeError(f"{name} must be a number or None, not {value!r:.200}{hint}")
    number = float(value.item() if hasattr(value, "shape") and hasattr(value, "item") else value)
    return number if math.isfinite(number) else None
