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

from sapwood.core.figures import listed
from sapwood.system.children import STOPPED_STATUS, is_child
from sapwood.system.durable_streams import protect_streams
from sapwood.system.exits import exit_now, trapping_os_exit, user_code

QUIET_SECONDS, LINGER_SECONDS = 2.0, 60.0
"""How long a finished command waits for what user code has left running, such as an upload: silently, and in all."""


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
        atexit.register((joined := threading.Event()).set)  # the first to run, once Python has joined its threads
        threading.Thread(target=_abandon_leftovers, args=[status, joined], name="exit", daemon=True).start()


def _abandon_leftovers(status: int, joined: threading.Event) -> None:
    """Python waits at exit for every thread and `multiprocessing` child that isn't a daemon, however long it runs."""
    time.sleep(QUIET_SECONDS)
    threads = [] if joined.is_set() else [x for x in threading.enumerate() if x is not threading.main_thread()]
    children = [child.name for child in multiprocessing.active_children() if not child.daemon]
    if names := [thread.name for thread in threads if not thread.daemon] + children:
        print(f"note: waiting up to {LINGER_SECONDS:g} s for your code's {listed(names)} to end", file=sys.stderr)
    time.sleep(LINGER_SECONDS - QUIET_SECONDS)
    for child in multiprocessing.active_children():
        child.kill()
    if not joined.is_set():
        atexit._run_exitfuncs()  # noqa: SLF001 (no public way)
        sys.stdout.flush()
        sys.stderr.flush()
        exit_now(status)
