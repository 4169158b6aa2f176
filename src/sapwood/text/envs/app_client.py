"""The trainer's side of the task-app contract: its requests, and how it reads the replies."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import httpx

from sapwood.core.errors import InputError
from sapwood.core.records import Score
from sapwood.net.addresses import APP_KEY_VARIABLE, below, checked_key, shown_url, uses_proxy

CHECK_SECONDS = 10.0
MAX_REPLY_BYTES = 64_000_000


@dataclass(frozen=True)
class Answer:
    status: int
    body: Any
    """None if it is not JSON."""
    complaint: str
    """The status and the start of the body, with no key in it."""


class AppClient:
    def __init__(self, url: str, key: str | None) -> None:
        self.name = f"the task app at {shown_url(url)}"
        self._url, self._key = url, checked_key(key, "the task app's key")
        self._settings: dict[str, Any] = {"headers": {"X-API-Key": key} if key else {}, "trust_env": uses_proxy(url)}
        self._client: httpx.AsyncClient | None = None

    def check(self) -> dict[str, int]:
        """Says what is wrong with the app, or else gives its splits' sizes."""
        with httpx.Client(timeout=CHECK_SECONDS, **self._settings) as client:
            try:
                health, info = (client.get(below(self._url, route)) for route in ("/health", "/task_info"))
            except httpx.TimeoutException:
                raise InputError(f"{self.name} didn't answer within {CHECK_SECONDS:g} s") from None
            except httpx.HTTPError as error:
                cause = self.describe(error)
                raise InputError(f"{self.name} can't be reached ({cause}). Start it, or correct env.url.") from None
        answers = [self._read(response.status_code, response.content) for response in (health, info)]
        if answers[0].status != 200:
            raise InputError(f"{self.name} answered /health with {answers[0].complaint}. {self.advice(answers[0])}")
        if self.refuses_key(answers[1]):
            raise InputError(f"{self.name} answered /task_info with {answers[1].complaint}. {self.advice(answers[1])}")
        return split_sizes(answers[1].body) if answers[1].status == 200 else {}

    async def rollout(self, body: dict[str, Any], token: str) -> Answer:
        """It raises httpx's errors. The caller sets the deadline."""
        if self._client is None:
            # Servers commonly close an idle connection after 5 s, and reusing one just then would fail.
            limits = httpx.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=2)
            timeout = httpx.Timeout(None, connect=CHECK_SECONDS)
            self._client = httpx.AsyncClient(timeout=timeout, limits=limits, **self._settings)
        content = bytearray()
        async with self._client.stream("POST", below(self._url, "/rollout"), json=body) as response:
            async for chunk in response.aiter_bytes():
                content += chunk
                if len(content) > MAX_REPLY_BYTES:
                    return Answer(response.status_code, None, f"a reply of over {MAX_REPLY_BYTES / 1e6:g} MB")
        return self._read(response.status_code, bytes(content), token)

    async def close(self) -> None:
        if self._client is not None:
            await self._client.aclose()
            self._client = None

    def describe(self, error: Exception) -> str:
        return scrub(f"{type(error).__name__}: {error}".removesuffix(": "), self._key)

    @staticmethod
    def refuses_key(answer: Answer) -> bool:
        return answer.status in (401, 403) or (answer.status == 400 and "key" in answer.complaint.lower())

    def advice(self, answer: Answer) -> str:
        if self.refuses_key(answer):
            sent = "The key that was sent is not the app's" if self._key else "No key was sent"
            return f"{sent}: set {APP_KEY_VARIABLE}, or env.api_key, to the one that the app has."
        if answer.status in (400, 422):
            return "Give what it asks for under env.policy_config (such as prompt_template) or env.env_config."
        return "Is env.url the app's own root?" if answer.status < 500 else "The app's own log may say why."

    def _read(self, status: int, content: bytes, token: str | None = None) -> Answer:
        try:
            body = json.loads(content)
        except (ValueError, RecursionError):
            body = None
        if status == 200 and body is not None:
            return Answer(status, body, "200")
        text = content[:2000].decode(errors="replace")
        text = scrub(text.replace(token, "TOKEN") if token else text, self._key)
        return Answer(status, body, f"{status}: {text}" if text else str(status))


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
