"""Lets long work say that it is still moving, so that a timeout can be for a lack of progress."""

import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class _Listener:
    report: Callable[[], object]
    seconds: float
    due: float


_listeners: list[_Listener] = []


def on_progress(report: Callable[[], object], seconds: float) -> None:
    """From now on, `report` is called when this process makes progress, after each pause of `seconds`."""
    _listeners.append(_Listener(report, seconds, time.monotonic() + seconds))


def note_progress() -> None:
    for listener in _listeners:
        if (now := time.monotonic()) >= listener.due:
            listener.due = now + listener.seconds
            listener.report()
