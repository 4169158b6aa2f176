"""Runs a coroutine so that Ctrl-C or SIGTERM cancels it at its next `await`, and never in the middle of an update."""

import asyncio
import os
import signal
import threading
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run_until_signalled(main: Coroutine[Any, Any, None]) -> None:
    """Raises `KeyboardInterrupt` once a signalled `main` has cleaned up. A second signal acts as it usually does."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(main)
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.getsignal(number) for number in _SIGNALS if in_main_thread}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def stop(number: int, frame: object) -> None:
        restore()
        os.write(2, b"\nStopping at the next whole step. Signal again to quit at once.\n")  # unlike print, lock-free
        if not loop.is_closed():
            loop.call_soon_threadsafe(task.cancel)

    def drive() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.get_loop().run_until_complete(task)

    for number in previous:
        signal.signal(number, stop)
    try:
        if _has_running_loop():  # as in a notebook
            with ThreadPoolExecutor(1) as pool:
                pool.submit(drive).result()
        else:
            drive()
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    finally:
        restore()


def _has_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
