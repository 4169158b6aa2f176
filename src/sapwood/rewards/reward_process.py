"""What runs in a reward's worker process. It imports little, so that a worker starts quickly."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from sapwood.core.registry import import_reference
from sapwood.core.reward_form import reward_form
from sapwood.core.score import Score, joined
from sapwood.rewards.calling import RewardCall
from sapwood.rewards.rollout import Scored
from sapwood.system.exits import report_of, user_code


@contextmanager
def timed_reward(function: Any, options: Mapping[str, Any]) -> Iterator[Callable[..., tuple[list[Score], float]]]:
    """Yields a function that maps one call's episodes to their scores and the seconds that scoring took."""
    reward = import_reference(function) if isinstance(function, str) else function
    form = reward_form(reward)
    assert form is not None

    def score(episodes: Sequence[Scored]) -> tuple[list[Score], float]:
        began, call = time.perf_counter(), RewardCall(form, episodes)
        try:
            with user_code("the reward", passes=()):
                result = call.start(reward, options)
                found = call.scores(runner.run(_awaited(result)) if inspect.isawaitable(result) else result)
        except Exception as error:
            found = [Score(None, failure="error", detail=joined(report_of(error), call.hint(error)))] * len(episodes)
        return found, time.perf_counter() - began

    with asyncio.Runner() as runner:
        yield score


async def _awaited(result: Awaitable[object]) -> object:
    return await result
