"""Ctrl-C, SIGTERM and a hang-up all stop a command. A run stops at an `await`, and never in the middle of an update."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from sapwood.system import watchdog
from sapwood.system.exits import UserExitError, place_of, trapping_os_exit, user_code

LEFTOVER_SECONDS = 5.0
"""How long tasks that are still running when a run ends have to finish, once they are cancelled."""


def stop_signals() -> list[signal.Signals]:
    """The signals that stop a command. SIGHUP is left out under `nohup`, or if the program has its own use for it."""
    handler = signal.getsignal(signal.SIGHUP)
    return [signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * (handler == signal.SIG_DFL or _is_ours(handler))]


def _is_ours(handler: object) -> bool:
    return getattr(handler, "__module__", None) == __name__


@contextmanager
def interruptible() -> Iterator[None]:
    """Makes SIGTERM and SIGHUP raise `KeyboardInterrupt`, as Ctrl-C does. Outside the main thread it is a no-op."""

    def interrupt() -> None:
        raise KeyboardInterrupt

    with _handling([n for n in stop_signals() if signal.getsignal(n) == signal.SIG_DFL], interrupt):
        yield


@contextmanager
def _handling(numbers: Iterable[signal.Signals], on_first: Callable[[], None]) -> Iterator[None]:
    """Calls `on_first` at the first signal. After that Ctrl-C raises, SIGTERM kills, and SIGHUP is ignored.

    A closing terminal sends SIGHUP twice, through the kernel and the shell, so a second one is no call to hurry.
    A fork inherits the handler. It outlasts what a terminal sends to the whole group, so that the run can still save.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.getsignal(number) for number in numbers if in_main_thread}
    process, is_signalled = os.getpid(), False
    afterwards: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGHUP: signal.SIG_IGN}

    def handle(number: int, frame: object) -> None:
        nonlocal is_signalled
        is_signalled = True
        for other in previous:
            signal.signal(other, afterwards.get(other, signal.SIG_DFL))
        if os.getpid() == process:
            on_first()
        elif number == signal.SIGTERM:  # `Pool.terminate` expects a fork to die
            signal.raise_signal(number)

    for number in previous:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in previous.items():
            if not (is_signalled and _is_ours(handler)):  # the outer block is stopping too, and restores its own
                signal.signal(number, signal.SIG_DFL if handler is None else handler)


def run_until_signalled(main: Coroutine[Any, Any, None]) -> None:
    """Raises `KeyboardInterrupt` once a signalled `main` has cleaned up. A second Ctrl-C or SIGTERM doesn't wait.

    If user code exits, `main` cleans up in the same way, and this raises `UserExitError`.
    """
    loop = asyncio.new_event_loop()

    async def guarded() -> None:
        with user_code("your code"):
            await main

    task = loop.create_task(guarded())

    def stop() -> None:
        watchdog.hurry()
        if not loop.is_closed():
            loop.call_soon_threadsafe(task.cancel)
        with suppress(OSError):  # the terminal may have gone. Unlike print, this takes no lock.
            os.write(2, b"\nStopping at the next whole step. Signal again to quit at once.\n")

    def drive() -> None:
        try:
            with trapping_os_exit(), user_code("your code"):
                _run_to_the_end(loop, task)
        finally:
            loop.close()  # unlike `asyncio.run`, this doesn't wait for a thread that hangs in `asyncio.to_thread`

    with watchdog.watching(), _handling(stop_signals(), stop):
        try:
            if _has_running_loop():  # as in a notebook
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(drive).result()
            else:
                drive()
        except asyncio.CancelledError as error:
            if task.cancelling() or watchdog.state.is_stopping:
                raise KeyboardInterrupt from None
            raise UserExitError(f"your code raised {error!r}{place_of(error)}") from error


def _run_to_the_end(loop: asyncio.AbstractEventLoop, main: asyncio.Task[None]) -> None:
    try:
        loop.run_until_complete(main)
    finally:
        if main.cancel():  # another task or a callback has raised out of the loop, and `main` has yet to save
            loop.run_until_complete(asyncio.wait([main]))
        if leftovers := asyncio.all_tasks(loop):
            for task in leftovers:
                task.cancel()
            loop.run_until_complete(asyncio.wait(leftovers, timeout=LEFTOVER_SECONDS))
        loop.run_until_complete(loop.shutdown_asyncgens())


def _has_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
