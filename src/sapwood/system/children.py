"""A `sapwood` command as a child process that never outlives its parent, even one that is killed."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from functools import cache
from typing import IO

_CHILD_VARIABLE = "SAPWOOD_TIED_TO_STDIN"
STOPPED_STATUS = 128 + signal.SIGTERM
"""A child's exit status when a signal has stopped it, so that its parent can tell that from a failure."""
ORPHAN_SECONDS = 20.0
"""How long a child has to save its work once its parent has gone."""


def start_sapwood(
    arguments: Sequence[str], environment: Mapping[str, str], output: IO[bytes] | None, keep_open: int
) -> subprocess.Popen[bytes]:
    """Starts the child in a new session, so the terminal's Ctrl-C doesn't reach it. It inherits the fd `keep_open`."""
    return subprocess.Popen(
        [sys.executable, "-u", "-P", "-m", "sapwood", *arguments],
        env={**environment, _CHILD_VARIABLE: "1"},
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        pass_fds=[keep_open],
        start_new_session=True,
    )


def follow_parent() -> None:
    """In a child of `start_sapwood`, starts a thread that stops the process when the parent's pipe closes."""

    def wait(pipe: int) -> None:
        os.read(pipe, 1)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(ORPHAN_SECONDS)
        os.killpg(0, signal.SIGKILL)

    if is_child():
        threading.Thread(target=wait, args=[os.dup(0)], name="parent", daemon=True).start()


@cache
def is_child() -> bool:
    """Whether `start_sapwood` started this process. The variable is removed, so that subprocesses don't inherit it."""
    return os.environ.pop(_CHILD_VARIABLE, None) is not None
