"""Sends episodes' calls to the sampler in rounds, so that batching, and thus rounding, don't depend on timing.

A round starts when every live episode waits on the sampler, and lists their calls in the episodes' order. The replies
go back together, so tools and rewards run concurrently between rounds.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from sapwood.core.errors import InputError
from sapwood.core.protocols import Sampler
from sapwood.core.records import Sample, SamplingParams, Watcher
from sapwood.system.async_tasks import cancel_and_wait

log = logging.getLogger(__name__)

STALL_SECONDS = 60.0
"""How long a round waits for an episode while nothing happens. It may be blocked on a lock that another holds."""
STALLED_SECONDS = 0.1
"""How long a round waits after the batch has stalled once, and so is no longer reproducible."""
GATHER_SECONDS, MOST_GATHER_SECONDS = 0.1, 1.0
"""In `run_freely`, how long the first calls wait for one more, and for all. A late one costs passes of its own."""

Result = TypeVar("Result")
Complete = Callable[[Sequence[int], SamplingParams, Watcher | None], Awaitable[Sample]]


@dataclass(frozen=True)
class _PendingCall:
    prompt: Sequence[int]
    params: SamplingParams
    watcher: Watcher | None
    reply: asyncio.Future[Sample]


async def run_in_lockstep(
    sampler: Sampler, episodes: Sequence[Callable[[Complete], Awaitable[Result]]]
) -> list[Result]:
    """Passes each episode a sampling function. A request's `InputError` goes to its episode; other errors end all."""
    pending: list[list[_PendingCall]] = [[] for _ in episodes]
    changed = asyncio.Event()

    async def complete(episode: int, prompt: Sequence[int], params: SamplingParams, watcher: Watcher | None) -> Sample:
        reply: asyncio.Future[Sample] = asyncio.get_running_loop().create_future()
        pending[episode].append(_PendingCall(prompt, params, watcher, reply))
        changed.set()
        return await reply

    tasks = [asyncio.ensure_future(episode(partial(complete, i))) for i, episode in enumerate(episodes)]
    for task in tasks:
        task.add_done_callback(lambda _: changed.set())
    patience = STALL_SECONDS
    try:
        while not all(task.done() for task in tasks):
            try:
                async with asyncio.timeout(patience if any(pending) else None):
                    await changed.wait()
                changed.clear()
                if not all(task.done() or waiting for task, waiting in zip(tasks, pending, strict=True)):
                    continue
            except TimeoutError:
                if patience == STALL_SECONDS:
                    log.warning(
                        "Some episodes kept the others from sampling for %g s, so this batch goes on without waiting "
                        "and can't be repeated exactly. Don't hold a lock or a semaphore across a call to the policy.",
                        STALL_SECONDS,
                    )
                patience = STALLED_SECONDS
            batch = [call for waiting in pending for call in waiting]
            for waiting in pending:
                waiting.clear()
            await _run_round(sampler, batch)
        return [task.result() for task in tasks]
    finally:
        await cancel_and_wait(tasks)


async def run_freely(sampler: Sampler, episodes: Sequence[Callable[[Complete], Awaitable[Result]]]) -> list[Result]:
    """Runs episodes with continuous batching: the first calls start together, and later ones join as they arrive."""
    gathered, calls, loop = asyncio.Event(), 0, asyncio.get_running_loop()

    def start_if_quiet(earlier_calls: int) -> None:
        if calls == earlier_calls:
            gathered.set()

    async def complete(prompt: Sequence[int], params: SamplingParams, watcher: Watcher | None) -> Sample:
        nonlocal calls
        calls += 1
        if calls == len(episodes):
            gathered.set()
        elif not gathered.is_set():
            loop.call_later(GATHER_SECONDS, start_if_quiet, calls)
            if calls == 1:
                loop.call_later(MOST_GATHER_SECONDS, gathered.set)
        await gathered.wait()
        return await sampler.submit(prompt, params, watcher)

    tasks = [asyncio.ensure_future(episode(complete)) for episode in episodes]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_and_wait(tasks)


async def _run_round(sampler: Sampler, batch: Sequence[_PendingCall]) -> None:
    outcomes = await asyncio.gather(*(_submit(sampler, call) for call in batch), return_exceptions=True)
    for call, outcome in zip(batch, outcomes, strict=True):
        if isinstance(outcome, BaseException) and not isinstance(outcome, InputError):
            raise outcome
        if call.reply.cancelled():
            continue
        if isinstance(outcome, InputError):
            call.reply.set_exception(outcome)
        else:
            call.reply.set_result(outcome)


def _submit(sampler: Sampler, call: _PendingCall) -> asyncio.Future[Sample]:
    try:
        return sampler.submit(call.prompt, call.params, call.watcher)
    except InputError as error:
        refused: asyncio.Future[Sample] = asyncio.get_running_loop().create_future()
        refused.set_exception(error)
        return refused
