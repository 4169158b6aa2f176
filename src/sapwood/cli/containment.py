"""What keeps a command's exit status true, whatever the user's code does in its process."""

import atexit
import multiprocessing
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer
from typer.core import TyperGroup

from sapwood.system.children import STOPPED_STATUS, is_child
from sapwood.system.durable_streams import protect_streams
from sapwood.system.exits import exit_now, trapping_os_exit, user_code

LINGER_SECONDS = 3.0
"""How long a finished command waits for threads and processes that user code has left running."""


class ContainedGroup(TyperGroup):
    """Typer itself would pass on a `sys.exit()` in the user's code as success, and exit with 130 on Ctrl-C."""

    def invoke(self, ctx: Any) -> Any:
        try:
            with trapping_os_exit(), user_code("your code"):
                return super().invoke(ctx)
        except KeyboardInterrupt:
            print("Stopped.", file=sys.stderr)
            raise typer.Exit(STOPPED_STATUS if is_child() else 1) from None


@contextmanager
def whole_process() -> Iterator[None]:
    """Wraps all that a program does. Its output can't be closed under it, and it exits soon after the block."""
    protect_streams()
    status = 1
    try:
        yield
        status = 0
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        raise
    finally:
        threading.Thread(target=_abandon_leftovers, args=[status], name="exit", daemon=True).start()


def _abandon_leftovers(status: int) -> None:
    """Python waits at exit for every thread and `multiprocessing` child that isn't a daemon, however long it runs."""
    time.sleep(LINGER_SECONDS)
    for child in multiprocessing.active_children():
        child.kill()
    if any(not thread.daemon and thread is not threading.main_thread() for thread in threading.enumerate()):
        atexit._run_exitfuncs()  # noqa: SLF001 (no public way)
        sys.stdout.flush()
        sys.stderr.flush()
        exit_now(status)
