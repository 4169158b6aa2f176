"""The trainer's side of the task-app contract: its requests, and how it reads the replies."""

import asyncio
import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import fmean
from typing import Any

from sapwood.core.errors import InputError
from sapwood.core.records import Score
from sapwood.net.addresses import shown_url
from sapwood.net.client import ConnectionPool, HttpClient, HttpReply, UnreachableError
from sapwood.net.keys import APP_KEY_VARIABLE, checked_key

CHECK_SECONDS = 10.0
MAX_REPLY_BYTES = 64_000_000
_REWARD_KEYS = ("outcome_objectives.reward", "outcome_reward", "mean_return", "outcome_score", "reward_mean")
_RETURNS_KEYS = ("episode_returns", "episode_rewards")


class AppClient:
    def __init__(self, url: str, key: str | None) -> None:
        self.name, self._pool = f"the task app at {shown_url(url)}", ConnectionPool()
        key = checked_key(key, "the task app's key")
        self._http = HttpClient(self.name, url, key, "X-API-Key", connect_seconds=CHECK_SECONDS, pool=self._pool)

    def check(self) -> dict[str, int]:
        """Raises if the app is unreachable, unhealthy or refuses the key. Returns the size of each split."""
        with ThreadPoolExecutor(1) as thread:  # the caller's thread may be running an event loop
            health, info = (
                thread.submit(asyncio.run, self._get(route)).result() for route in ("/health", "/task_info")
            )
        if health.status != 200:
            raise self.refusal("/health", health)
        if refuses_key(info):
            raise self.refusal("/task_info", info)
        return split_sizes(info.json) if info.status == 200 else {}

    async def _get(self, route: str) -> HttpReply:
        """The whole reply has a deadline, since a URL that leads to an endless stream would hold up a service."""
        http = replace(self._http, timeout_seconds=CHECK_SECONDS, advice="Start it, or correct env.url.", pool=None)
        try:
            async with asyncio.timeout(2 * CHECK_SECONDS):
                return await http.request("GET", route, max_bytes=MAX_REPLY_BYTES)
        except TimeoutError:
            raise InputError(f"{self.name} has not ended its reply to {route} in {2 * CHECK_SECONDS:g} s") from None
        except UnreachableError as error:
            raise InputError(str(error)) from None

    async def rollout(self, body: dict[str, Any], token: str) -> HttpReply:
        """Posts to `/rollout` with no timeout. `token` is the episode's, and is redacted if an error quotes it."""
        reply = await self._http.request("POST", "/rollout", body, max_bytes=MAX_REPLY_BYTES)
        return replace(reply, secrets=[*reply.secrets, token])

    async def close(self) -> None:
        await self._pool.aclose()

    def refusal(self, route: str, reply: HttpReply) -> InputError:
        return InputError(f"{self.name} answered {route} with {reply.summary}. {self.advice(reply)}")

    def advice(self, reply: HttpReply) -> str:
        if refuses_key(reply):
            sent = "The key that was sent is not the app's" if self._http.key else "No key was sent"
            return f"{sent}: set {APP_KEY_VARIABLE}, or env.api_key, to the one that the app has."
        if reply.status in (400, 422):
            return "Give what it asks for under env.policy_config (such as prompt_template) or env.env_config."
        return "Is env.url the app's own root?" if reply.status < 500 else "The app's own log may say why."


def refuses_key(reply: HttpReply) -> bool:
    return reply.status in (401, 403) or (reply.status == 400 and "key" in reply.summary.lower())


def split_sizes(info: Any) -> dict[str, int]:
    """Each split's size, from `/task_info`. A single count is the training split's. Empty if there is no count."""
    info = info[0] if isinstance(info, list) and info else info
    sizes = _at(info, "taskset.sizes")
    if isinstance(sizes, dict) and (declared := {name: size for name, size in sizes.items() if _is_count(size)}):
        return declared
    counts = (_at(info, "dataset.train_count"), _at(info, "count"))
    return next(({"train": count} for count in counts if _is_count(count)), {})


def score_of(reply: Any) -> Score:
    """Reads the score from the reply to `/rollout`."""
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
    """Every place in the reply that may hold the reward, in order of precedence, each as a list to average."""
    metrics = _at(reply, "metrics")
    steps = [step for trajectory in _items(reply, "trajectories") for step in _items(trajectory, "steps")]
    rewards = [reward for step in steps if (reward := _at(step, "reward")) is not None]
    total = [sum(rewards)] if rewards and all(map(_is_number, rewards)) else rewards
    returns = (given if isinstance(given := _at(metrics, key), list) else [given] for key in _RETURNS_KEYS)
    return [*([_at(metrics, key)] for key in _REWARD_KEYS), *returns, total]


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
