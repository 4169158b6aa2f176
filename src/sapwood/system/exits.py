"""Calls user code in this process so that an exit becomes an error, and a fork never runs on into Sapwood's code."""

import os
import threading
import traceback
from asyncio import CancelledError
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from sapwood.core.errors import SapwoodError

exit_now: Callable[[int], NoReturn] = os._exit
"""`os._exit`, even while `trapping_os_exit` has replaced it."""
_trapped: list[tuple[int, threading.Thread]] = []
"""The process and thread of each open `trapping_os_exit`. Runs in several threads may end in any order."""


class UserExitError(SapwoodError):
    """User code tried to end the process, or raised something else that `except Exception` doesn't catch."""


@contextmanager
def user_code(
    name: str, passes: tuple[type[BaseException], ...] = (KeyboardInterrupt, CancelledError, GeneratorExit)
) -> Iterator[None]:
    """Turns `SystemExit`, and any other non-`Exception` but those in `passes`, into a `UserExitError`.

    A process that was forked within the block exits at its end. Otherwise it would go on as a second trainer.
    """
    process, status = os.getpid(), 0
    try:
        yield
    except BaseException as error:
        code = error.code if isinstance(error, SystemExit) else 1
        status = code if isinstance(code, int) else int(code is not None)
        if isinstance(error, (Exception, *passes)):
            raise
        verb = "tried to exit with" if isinstance(error, SystemExit) else "raised"
        raise UserExitError(f"{name} {verb} {error!r}{place_of(error)}") from error
    finally:
        if os.getpid() != process:
            exit_now(status)


def place_of(error: BaseException) -> str:
    """Where it was raised, such as " (tools.py, line 7)"."""
    frames = _without_guards(traceback.extract_tb(error.__traceback__))
    return f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""


def report_of(error: BaseException) -> str:
    """The traceback of an error in user code. An exit needs none, since its message has the place."""
    if isinstance(error, UserExitError):
        return str(error)
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = _without_guards(report.stack) or report.stack
    return "".join(report.format())


def _without_guards(frames: traceback.StackSummary) -> list[traceback.FrameSummary]:
    return [frame for frame in frames if not frame.filename.startswith((os.path.dirname(__file__) + os.sep, "<frozen"))]


class UserThread(threading.Thread):
    """A thread whose owner reports its `SystemExit`."""


@contextmanager
def trapping_os_exit() -> Iterator[None]:
    """Makes `os._exit` raise `SystemExit` in this thread and in a `UserThread`. Forks keep the real one.

    In another thread nothing would report that exception, so there it ends the process, though never with status 0.
    """
    _trapped.append(entry := (os.getpid(), threading.current_thread()))
    os._exit = _trap
    try:
        yield
    finally:
        _trapped.remove(entry)
        if not _trapped:
            os._exit = exit_now  # type: ignore[assignment]


def _trap(status: int) -> NoReturn:
    thread, owners = threading.current_thread(), [owner for process, owner in _trapped if process == os.getpid()]
    if not owners:
        exit_now(status)
    if thread in owners or isinstance(thread, UserThread):
        raise SystemExit(status)
    if not status:
        os.write(2, f"error: the thread {thread.name} ended the process with os._exit(0)\n".encode())
    exit_now(status or 1)
