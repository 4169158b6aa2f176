"""What runs in a reward's worker process. It imports little, so that a worker starts quickly."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from sapwood.core.records import Score
from sapwood.core.registry import import_reference
from sapwood.system.exits import report_of, user_code


@contextmanager
def timed_reward(function: Any, options: Mapping[str, Any]) -> Iterator[Callable[..., tuple[Score, float]]]:
    """Yields a function that maps a completion and its row to their score and the seconds that scoring took."""
    reward = import_reference(function) if isinstance(function, str) else function

    def score(completion: str, row: Mapping[str, Any]) -> tuple[Score, float]:
        began = time.perf_counter()
        try:
            with user_code("the reward", passes=()):
                result = reward(completion, row, **options)
                found = Score.of(runner.run(_awaited(result)) if inspect.isawaitable(result) else result)
        except Exception as error:
            found = Score(None, failure="error", detail=report_of(error))
        return found, time.perf_counter() - began

    with asyncio.Runner() as runner:
        yield score


async def _awaited(result: Awaitable[object]) -> object:
    return await result
