"""Keeps control characters and secrets out of what a command prints."""

import re
import sys
from typing import IO, Any

from sapwood.system.secrets import hide_secrets


def plain(text: str) -> str:
    """Replaces the control characters through which a model's or a file's text could drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


class _GuardedStream:
    def __init__(self, stream: IO[str]) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        self.stream.write(plain(hide_secrets(text)))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def guard_streams() -> None:
    """From now on, whatever is written to `sys.stdout` or `sys.stderr` is cleaned first."""
    sys.stdout, sys.stderr = _GuardedStream(unguarded(sys.stdout)), _GuardedStream(unguarded(sys.stderr))


def unguarded(stream: IO[str]) -> IO[str]:
    return stream.stream if isinstance(stream, _GuardedStream) else stream
