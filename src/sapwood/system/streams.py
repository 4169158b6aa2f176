"""Keeps text as text in a terminal. All that a process prints passes through here, to lose its secrets and controls."""

import re
import sys
from collections.abc import Iterable
from typing import IO, Any

from sapwood.system.secrets import secret_hider

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
"""C0 and C1 controls except tab and newline, and the characters that override the direction of text."""
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_REDRAW = re.compile(r"(\x1b\[A)+\Z|\r")
"""How a write begins when a library's progress bar returns to its own line."""


def plain(text: str) -> str:
    """Spells out each character that could drive a terminal. The spelling is JSON's, so JSON keeps its value."""
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text.replace("\r\n", "\n"))


class GuardedStream:
    """Stands in for stdout or stderr. Libraries' colours are dropped, since they can't be told from a data file's."""

    def __init__(self, inner: IO[str], has_progress_bars: bool) -> None:
        self.inner, self._hide = inner, secret_hider()
        self._has_progress_bars = has_progress_bars

    def write(self, text: str) -> int:
        redraw = found[0] if self._has_progress_bars and (found := _REDRAW.match(text)) else ""
        self.inner.write(redraw + plain(self._hide(_COLOUR.sub("", text.removeprefix(redraw)))))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)


def guard_streams() -> None:
    """Guards stdout and stderr until the process ends, so that an uncaught exception's traceback is covered too."""
    for name in ("stdout", "stderr"):
        if stream := getattr(sys, name):  # None if it was closed before the process began
            setattr(sys, name, GuardedStream(unguarded(stream), has_progress_bars=name == "stderr"))


def unguarded(stream: IO[str]) -> IO[str]:
    return stream.inner if isinstance(stream, GuardedStream) else stream
