"""Reads what a task app says: its sizes, an episode's reward, and its complaints."""

import math
import re
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from sapwood.core.records import Score

_REWARD_KEYS = ("outcome_objectives.reward", "outcome_reward", "mean_return", "outcome_score", "reward_mean")
_RETURNS_KEYS = ("episode_returns", "episode_rewards")
_KEY_FRAGMENT = 4
"""Any run of this many of a key's characters is taken to be a quote of it."""


def split_sizes(info: Any) -> dict[str, int]:
    """By split, from `/task_info`. A single count is the training split's. Empty if there is none."""
    info = info[0] if isinstance(info, list) and info else info
    sizes = _at(info, "taskset.sizes")
    if isinstance(sizes, dict) and (declared := {name: size for name, size in sizes.items() if _is_count(size)}):
        return declared
    counts = (_at(info, "dataset.train_count"), _at(info, "count"))
    return next(({"train": count} for count in counts if _is_count(count)), {})


def score_of(reply: Any) -> Score:
    """From the reply to `/rollout`."""
    metrics = _at(reply, "metrics")
    rewards = next((given for given in _reward_sources(reply) if given not in (None, [], [None])), None)
    if not isinstance(rewards, list) or not all(_is_number(reward) for reward in rewards):
        found = "none" if rewards is None else f"{rewards!r:.80}, which is no number"
        return Score(None, failure="error", detail=f"its reply needs a reward, as metrics.mean_return, and has {found}")
    if not all(math.isfinite(reward) for reward in rewards):
        return Score(None, failure="unscored", detail=f"its reward was {rewards[0]}")
    tables = (table for table in (metrics, _at(metrics, "details")) if isinstance(table, dict))
    others = {name: value for table in tables for name, value in table.items() if name not in (*_REWARD_KEYS, "reward")}
    numbers = {name: float(value) for name, value in others.items() if _is_number(value) and math.isfinite(value)}
    return Score(fmean(rewards), numbers)


def _reward_sources(reply: Any) -> list[Any]:
    """In order of precedence, each as a list to take the mean of."""
    metrics = _at(reply, "metrics")
    steps = [step for trajectory in _items(reply, "trajectories") for step in _items(trajectory, "steps")]
    rewards = [reward for step in steps if (reward := _at(step, "reward")) is not None]
    total = [sum(rewards)] if rewards and all(map(_is_number, rewards)) else rewards
    returns = (given if isinstance(given := _at(metrics, key), list) else [given] for key in _RETURNS_KEYS)
    return [*([_at(metrics, key)] for key in _REWARD_KEYS), *returns, total]


def scrub(text: str, *secrets: str | None) -> str:
    """An app's error, short and fit for a log. It may quote a key, or a part of one."""
    text = " ".join(text[:2000].split())
    hidden = [False] * len(text)
    for secret in filter(None, secrets):
        width = min(_KEY_FRAGMENT, len(secret))
        for start in range(len(text) - width + 1):
            if text[start : start + width] in secret:
                hidden[start : start + width] = [True] * width
    masked = "".join("\0" if hide else character for character, hide in zip(text, hidden, strict=True))
    return re.sub(r"\0+|\bsk[-_][\w*.\0-]{4,}", "[hidden]", masked)[:500]


def _at(value: Any, path: str) -> Any:
    for key in path.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _items(value: Any, key: str) -> list[Any]:
    return found if isinstance(found := _at(value, key), list) else []


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < 1e300)


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0
