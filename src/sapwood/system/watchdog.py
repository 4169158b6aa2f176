"""Interrupts user code that blocks the main thread for too long, or that keeps a signalled run from stopping.

A thread signals the main one, whose handler raises. Code that holds the GIL, as a regex does, starves that thread, so
a CPU-time timer sends the same signal. It is SIGVTALRM because user code often has its own use for SIGALRM. Neither is
sent until a call has used its time, since a signal makes a native library's system call fail with EINTR.
"""

import math
import os
import signal
import threading
import time
from asyncio import CancelledError
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from sapwood.core.errors import SapwoodError
from sapwood.system.exits import exit_now, place_of, user_code

TICK_SECONDS = 0.5
STOP_SECONDS = 2.0
"""How long user code may block once a signal has asked the run to stop."""
STUCK_SECONDS = 20.0
"""After this long of interruptions with no effect, the run is saved from another thread and the process ends."""
_MAX_TIMER_SECONDS = 1e7
"""`setitimer` refuses infinity, and on macOS anything over 1e8."""

Result = TypeVar("Result")


class BlockedError(SapwoodError):
    """User code ran past its limit without returning."""


class _Interruption(BaseException):
    """Not an `Exception`, so that it passes a retry loop's handler."""


@dataclass
class _Call:
    name: str
    seconds: float
    elapsed: float = 0.0
    checked: float = field(default_factory=time.monotonic)

    @property
    def seconds_left(self) -> float:
        return (min(self.seconds, STOP_SECONDS) if state.is_stopping else self.seconds) - self.elapsed

    def is_overdue(self, longest_gap: float) -> bool:
        """Counts the time since the last check, up to `longest_gap`."""
        now = time.monotonic()
        self.elapsed, self.checked = self.elapsed + min(now - self.checked, longest_gap), now
        return self.seconds_left < 0

    def set_timer(self) -> None:
        signal.setitimer(signal.ITIMER_VIRTUAL, min(max(self.seconds_left, TICK_SECONDS), _MAX_TIMER_SECONDS))


@dataclass
class _State:
    thread: int | None = None
    """The thread that is watched, if any."""
    call: _Call | None = None
    saves: list[Callable[[], object]] = field(default_factory=list)
    reports: list[Callable[[BlockedError], object]] = field(default_factory=list)
    is_stopping: bool = False
    blocked_seconds: float = 0.0
    """How long user code has run since the stop was asked for."""


state = _State()


def call_with_limit(name: str, seconds: float, function: Callable[..., Result], /, *arguments: Any) -> Result:
    """Calls user code. Under `watching`, it raises `BlockedError` after `seconds`, or `CancelledError` on a stop."""
    with user_code(name):
        if state.thread != threading.get_ident() or state.call:
            return function(*arguments)
        call = _Call(name, seconds)
        began = call.checked
        try:
            try:
                state.call = call
                call.set_timer()
                return function(*arguments)
            finally:
                state.call = None
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
                state.blocked_seconds += (time.monotonic() - began) * state.is_stopping
        except _Interruption as interruption:
            if state.is_stopping:
                raise CancelledError from None
            place = place_of(interruption)
            raise BlockedError(f"{name} blocked for over {seconds:g} s (rollouts.timeout_seconds){place}") from None


def hurry() -> None:
    """For a signal's handler: from now on, user code has only `STOP_SECONDS`."""
    state.is_stopping = True
    if state.call:
        state.call.set_timer()


def saving_if_stuck(save: Callable[[], object]) -> AbstractContextManager[None]:
    """If user code in the block can't be interrupted, another thread calls `save` before it ends the process."""
    return _registered(state.saves, save)


def reporting_if_stuck(report: Callable[[BlockedError], object]) -> AbstractContextManager[None]:
    """If user code in the block can't be interrupted, no `except` runs, so another thread gives `report` the cause."""
    return _registered(state.reports, report)


@contextmanager
def _registered(callbacks: list[Any], callback: object) -> Iterator[None]:
    callbacks.append(callback)
    try:
        yield
    finally:
        callbacks.remove(callback)


@contextmanager
def watching() -> Iterator[None]:
    """Enforces the limits of `call_with_limit`. Only the main thread can be interrupted, so elsewhere it is a no-op."""
    if threading.current_thread() is not threading.main_thread() or state.thread:
        yield
        return
    signal.signal(signal.SIGVTALRM, _interrupt)  # it stays, since the default would let a late signal kill the process
    done, state.thread = threading.Event(), threading.get_ident()
    threading.Thread(target=_watch, args=[state.thread, done], name="watchdog", daemon=True).start()
    try:
        yield
    finally:
        done.set()
        state.thread, state.is_stopping, state.blocked_seconds = None, False, 0.0


def _interrupt(number: int, frame: object) -> None:
    if call := state.call:
        is_overdue = call.is_overdue(math.inf)
        call.set_timer()
        if is_overdue:
            raise _Interruption


def _watch(thread: int, done: threading.Event) -> None:
    interrupted, attempts = None, 0
    while not done.wait(TICK_SECONDS):
        if (call := state.call) and call.is_overdue(4 * TICK_SECONDS):  # the process may have been suspended
            interrupted, attempts = call, attempts + 1 if call is interrupted else 1
            if attempts * TICK_SECONDS > STUCK_SECONDS:
                _save_and_exit(call)
            signal.pthread_kill(thread, signal.SIGVTALRM)


def _save_and_exit(call: _Call) -> None:
    state.call = None
    cause = f"{call.name} has blocked for {call.elapsed:.0f} s and can't be interrupted, so the run ends here."
    try:
        for save in state.saves:
            save()
        cause += " The last whole step is saved." * bool(state.saves)
    finally:
        with suppress(OSError):
            os.write(2, f"\nerror: {cause}\n".encode())
        with suppress(Exception):
            for report in state.reports:
                report(BlockedError(cause))
        exit_now(1)
