"""Standard output and error that outlast a closed terminal, a broken pipe, and user code that closes them."""

import errno
import io
import os
import signal
import sys
from typing import Any


class _Descriptor(io.FileIO):
    """Writes to a private copy of a descriptor, since after `os.close(1)` the next file to be opened becomes 1."""

    def __init__(self, number: int) -> None:
        super().__init__(os.dup(number), "w", closefd=False)
        self._number, self._is_gone = number, False

    def fileno(self) -> int:
        return self._number

    def write(self, data: Any) -> int:
        try:
            return len(data) if self._is_gone else super().write(data)
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE):
                raise
            self._is_gone = True
            if error.errno == errno.EPIPE and callable(signal.getsignal(signal.SIGHUP)):
                os.kill(os.getpid(), signal.SIGHUP)
            return len(data)


class _Stream(io.TextIOWrapper):
    def close(self) -> None:
        self.flush()


def protect_streams() -> None:
    """Replaces `sys.stdout` and `sys.stderr` for good. What is written once their reader has gone is discarded.

    A broken pipe, as after `| head`, also counts as a hang-up: a command that handles SIGHUP saves and stops.
    """
    for name in ("stdout", "stderr"):
        if isinstance(old := getattr(sys, name), io.TextIOWrapper):
            old.flush()
            buffer = io.BufferedWriter(_Descriptor(old.fileno()))
            by_line = old.line_buffering or old.write_through
            setattr(sys, name, _Stream(buffer, old.encoding, old.errors, line_buffering=by_line))
