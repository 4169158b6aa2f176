"""`Deadline`: ends the episodes of a batch that hang, and keeps what they and their tasks raise off the event loop.

The batch has one clock, which runs only while nothing happens in it. An episode may be queueing behind another, so
it can't be told from a hung one while any other samples, is scored, or ends.
"""

import asyncio
import math
import time
import types
from collections.abc import AsyncIterator, Coroutine, Generator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from sapwood.core.errors import SapwoodError
from sapwood.system import watchdog
from sapwood.system.exits import UserExitError, place_of
from sapwood.system.progress import note_progress

TICKS = 20
"""The clock counts ticks, so time for which the event loop was blocked or the process suspended counts as one."""
CLEANUP_SECONDS = 5.0
"""How long a cancelled episode has for its `finally` blocks. After that it is left behind."""

Result = TypeVar("Result")
_current: ContextVar["Deadline | None"] = ContextVar("deadline", default=None)
"""Set in an episode, and so in every task that it starts."""


class HungError(SapwoodError):
    """An episode awaited something for longer than the deadline."""


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._ticks = 0
        self._pauses: dict[object, float] = {}
        """When each pause runs out."""
        self._expiries: dict[asyncio.Future[None], set[object]] = {}

    @asynccontextmanager
    async def enforced(self) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        if loop.get_task_factory() is None:
            loop.set_task_factory(_new_task)  # it stays, for tasks that outlive the batch
        clock = asyncio.create_task(self._tick())
        try:
            yield
        finally:
            clock.cancel()

    async def run(self, episode: Coroutine[Any, Any, Result], waits: set[object]) -> Result:
        """Runs `episode` as a task. It is not hung while `waits` has anything in it."""
        (context := copy_context()).run(_current.set, self)
        loop = asyncio.get_running_loop()
        task, expiry = loop.create_task(episode, context=context), loop.create_future()
        self._expiries[expiry] = waits
        try:
            await asyncio.wait([task, expiry], return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise HungError(f"the episode hung for {self.seconds:g} s (rollouts.timeout_seconds){_place(episode)}")
        finally:
            del self._expiries[expiry]
            self._ticks = 0
            if task.cancel():
                await asyncio.wait([task], timeout=CLEANUP_SECONDS)
            if task.done() and not task.cancelled():
                task.exception()  # or asyncio logs one that was raised while cleaning up
        try:
            return task.result()
        except asyncio.CancelledError as error:
            raise UserExitError(f"the episode raised {error!r}{place_of(error)}") from error

    def pause(self, reason: object, seconds: float = math.inf) -> None:
        self._pauses[reason] = time.monotonic() + seconds

    def resume(self, reason: object) -> None:
        del self._pauses[reason]
        self._ticks = 0

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(self.seconds / TICKS)
            if time.monotonic() < max(self._pauses.values(), default=0):
                self._ticks = 0
                continue
            self._ticks += 1
            note_progress()  # on a cluster, this wait is not a hung worker
            for expiry, waits in self._expiries.items() if self._ticks > TICKS else ():
                if not (waits or expiry.done()):
                    expiry.set_result(None)


@contextmanager
def own_timeout(seconds: float | None = None) -> Iterator[None]:
    """In an episode, stops the clock for a wait that has a timeout of its own, for at most `seconds`."""
    if deadline := _current.get():
        deadline.pause(reason := object(), seconds or math.inf)
    try:
        yield
    finally:
        if deadline:
            deadline.resume(reason)


@contextmanager
def outside_episode() -> Iterator[None]:
    """Tasks that start in this block are Sapwood's own, such as the sampler's, and are never interrupted."""
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)


def _new_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    context = options.get("context")
    if not (deadline := _current.get() if context is None else context.get(_current)):
        return asyncio.Task(coroutine, loop=loop, **options)

    async def guarded() -> Any:
        return await _step_by_step(coroutine, deadline.seconds)

    task = asyncio.Task(guarded(), loop=loop, **options)
    task.add_done_callback(lambda _: coroutine.close())  # one that was cancelled before it began would warn
    return task


@types.coroutine
def _step_by_step(coroutine: Coroutine[Any, Any, Result], seconds: float) -> Generator[Any, Any, Result]:
    """Awaits `coroutine`, with each stretch between its awaits as one call of user code."""
    thrown: BaseException | None = None
    is_hurried = False
    while True:
        if watchdog.state.blocked_seconds > watchdog.STOP_SECONDS and not is_hurried:
            # Hundreds of episodes may be ready to block in turn, ahead of the stop's own cancellation.
            thrown, is_hurried = thrown or asyncio.CancelledError(), True
        try:
            step = coroutine.send if thrown is None else coroutine.throw
            awaited = watchdog.call_with_limit("the episode", seconds, step, thrown)
        except StopIteration as end:
            return end.value
        except (KeyboardInterrupt, GeneratorExit) as error:
            if watchdog.state.is_stopping:  # a second Ctrl-C
                raise
            raise UserExitError(f"the episode raised {error!r}{place_of(error)}") from error
        try:
            thrown = None
            yield awaited
        except GeneratorExit:
            raise
        except BaseException as error:
            thrown = error


def _place(coroutine: Any) -> str:
    """The innermost line outside asyncio at which `coroutine` waits."""
    place = ""
    while frame := getattr(coroutine, "cr_frame", None):
        if not frame.f_globals.get("__name__", "").startswith("asyncio"):
            place = f" ({frame.f_code.co_filename}, line {frame.f_lineno})"
        coroutine = coroutine.cr_await
    return place
