"""Calls to workers. Every wait has a deadline, and an error names the worker that caused it."""

import asyncio
import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sapwood.cluster.runtime.host import PROGRESS_CHECKS, Failure, WorkerInfo
from sapwood.cluster.runtime.serialization import pack
from sapwood.core.errors import WorkerLostError, WorkerTimeoutError
from sapwood.system.secrets import hide_secrets

CAUSE_SECONDS = 15.0
"""How long an error from torch.distributed is held back, in case another rank reports what caused it."""


@dataclass(frozen=True)
class Member:
    """One process of a group. It can be sent to another worker, which may then call it."""

    actor: Any
    info: WorkerInfo


class Handle:
    """A pending call. `wait()` or `await` returns each rank's result, or raises as soon as one rank has failed."""

    def __init__(self, members: Sequence[Member], method: str | None, /, *args: Any, **kwargs: Any) -> None:
        import ray

        packed = pack((args, kwargs))
        shared = ray.put(packed) if len(members) > 1 else packed
        self._members = list(members)
        self._settled: Future[None] = Future()
        self._settled.set_running_or_notify_cancel()  # so that a waiter who gives up can't cancel it
        self._outcomes: dict[int, Any] = {}
        self._references = [member.actor.call.remote(method, shared) for member in members]
        for index, reference in enumerate(self._references):
            reference.future().add_done_callback(lambda done, index=index: self._on_done(index, done))

    def _on_done(self, index: int, done: Future[Any]) -> None:
        """Records one rank's outcome. It runs on one of Ray's threads."""
        info = self._members[index].info
        lost = WorkerLostError(f"{info.label} has died", info.id)
        outcome = Failure(lost, False) if done.exception() else done.result()
        self._outcomes[index] = outcome
        if len(self._outcomes) == len(self._members) or (isinstance(outcome, Failure) and not outcome.is_secondary):
            self._settle()
        elif isinstance(outcome, Failure):  # the other ranks may wait for this one until their own timeout
            timer = threading.Timer(CAUSE_SECONDS, self._settle)
            timer.daemon = True
            timer.start()

    def _settle(self) -> None:
        with suppress(InvalidStateError):
            self._settled.set_result(None)

    def cancel(self) -> None:
        """Cancels the call. One that is already running stops only if it checks Ray's `is_canceled()`."""
        import ray

        for reference in () if self.done() else self._references:
            ray.cancel(reference, recursive=False)

    def done(self) -> bool:
        return self._settled.done()

    def wait(self, timeout: float | None = None) -> list[Any]:
        """Returns each rank's result. After a `TimeoutError` the call keeps running, and may be waited for again.

        With no `timeout`, it waits until no rank has made progress for the cluster's `timeout_seconds`.
        """
        for seconds in self._pauses() if timeout is None else [timeout]:
            wait([self._settled], seconds)
        return self._results(timeout)

    def __await__(self) -> Generator[Any, None, list[Any]]:
        return self._awaited().__await__()

    async def _awaited(self) -> list[Any]:
        settled = asyncio.wrap_future(self._settled)
        for seconds in self._pauses():
            await asyncio.wait([settled], timeout=seconds)
        return self._results(None)

    def _pauses(self) -> Iterator[float]:
        seen, idle = 0, 0
        while idle < PROGRESS_CHECKS and not self.done():
            yield self._members[0].info.timeout / PROGRESS_CHECKS
            if not self.done():
                progress = sum(member.info.progress() for member in self._members)
                seen, idle = progress, idle + 1 if progress == seen else 0

    def _results(self, timeout: float | None) -> list[Any]:
        is_done, outcomes = self.done(), dict(self._outcomes)
        failures = sorted((x for x in outcomes.values() if isinstance(x, Failure)), key=lambda x: x.is_secondary)
        pending = [member.info for index, member in enumerate(self._members) if index not in outcomes]
        if failures and (is_done or not (failures[0].is_secondary and pending)):
            error = failures[0].error  # redact again: a worker knows only its own environment's secrets
            error.args = tuple(hide_secrets(part) if isinstance(part, str) else part for part in error.args)
            raise error
        if pending:
            late, seconds = pending[0], pending[0].timeout if timeout is None else timeout
            detail = ", and has shown no progress" * (timeout is None)
            raise WorkerTimeoutError(f"{late.label} has not answered in {seconds:g} s{detail}", late.id)
        return [outcomes[index].open() for index in range(len(self._members))]
