"""How many of the machine's cores this process can really use: within its container's quota, and beside other work."""

import math
import os
import time
from contextlib import suppress

import psutil

from sapwood.system.cgroups import cpu_limits

INTERVAL_SECONDS = 0.25
STALE_SECONDS = 3.0


def quota_cores() -> int | None:
    """A container's CPU limit, in whole cores."""
    return min(map(math.ceil, cpu_limits()), default=None)


class FreeCores:
    """Counts the cores that other programs leave free, a few times a second.

    Threads that wait for one another should be no more than that. One that shares its core holds up all the others.
    """

    def __init__(self) -> None:
        self._quota = quota_cores() or math.inf
        self._time, (self._others, cores) = time.monotonic(), _others_seconds()
        self._counts = (int(min(cores, self._quota)),) * 2
        """The last two readings. The higher counts, so that a short burst, as of a task app, changes nothing."""

    def __call__(self) -> int:
        if (elapsed := time.monotonic() - self._time) >= INTERVAL_SECONDS:
            others, cores = _others_seconds()
            if elapsed < STALE_SECONDS:  # after a longer pause, the others may be rewards that have finished
                free = round(cores - (others - self._others) / elapsed)
                self._counts = self._counts[1], int(max(1, min(free, self._quota)))
            self._time, self._others = self._time + elapsed, others
        return max(self._counts)


def _others_seconds() -> tuple[float, int]:
    """The CPU time that other processes have had on the cores that this one may use, and the number of those."""
    cores = psutil.cpu_times(percpu=True)
    if hasattr(os, "sched_getaffinity") and len(allowed := _allowed_cores()) < len(cores):
        cores = [core for number, core in enumerate(cores) if number in allowed]
    is_nice = os.nice(0) > 0  # otherwise nice processes make way for this one
    return sum(core.user + core.system + core.nice * is_nice for core in cores) - time.process_time(), len(cores)


def _allowed_cores() -> set[int]:
    """Those of all threads, since `OMP_PROC_BIND` ties each to one."""
    allowed = os.sched_getaffinity(0)
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            allowed |= os.sched_getaffinity(int(thread))
    return allowed
