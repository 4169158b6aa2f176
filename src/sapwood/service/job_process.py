"""`JobProcess`: a running job's processes, and the limits on their time and memory."""

import math
import os
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass

from sapwood.system.process_tree import ProcessTree

GRACE_SECONDS = 10.0
"""How long a job that is cancelled, or whose service stops, has to save its step."""
LIMIT_GRACE_SECONDS = 600.0
"""How long a job that is over a limit has. Nobody is waiting, and a large model's update may take minutes."""
MEMORY_MARGIN = 1.1
"""A job that takes this many times its limit is killed at once, since the machine may not last while it saves."""
MEASURE_SECONDS = 1.0


@dataclass(frozen=True)
class JobLimits:
    hours: float = math.inf
    memory_gb: float = math.inf


class JobProcess:
    def __init__(self, process: subprocess.Popen[bytes], limits: JobLimits) -> None:
        """`process` must lead its own process group."""
        self._process, self._limits, self._tree = process, limits, ProcessTree(process.pid)
        self._began = self._next_measure = time.monotonic()
        self._kill_at = math.inf
        self.exceeded: str | None = None
        """The limit that it was stopped for, as the start of a sentence."""

    def stop(self, grace_seconds: float = GRACE_SECONDS) -> None:
        """Tells it to save and exit. It is signalled only once, since a second signal would make it quit unsaved."""
        if self._kill_at == math.inf:
            self._process.terminate()
        self._kill_at = min(self._kill_at, time.monotonic() + grace_seconds)

    def enforce_limits(self) -> None:
        now, hours, memory_gb = time.monotonic(), self._limits.hours, self._limits.memory_gb
        if now - self._began > hours * 3600 and not self.exceeded:
            self.exceeded = f"the job ran for {hours:g} hours, which is this service's limit (--max-job-hours)"
            self.stop(LIMIT_GRACE_SECONDS)
        if now >= self._next_measure:
            self._next_measure = now + MEASURE_SECONDS
            if used := self._tree.memory_over(memory_gb * 1e9):
                self.exceeded = self.exceeded or (
                    f"the job took {used / 1e9:.2f} GB of memory, and this service's limit is {memory_gb:.4g} GB "
                    "(--max-job-memory-gb)"
                )
                self.stop(0 if used > memory_gb * 1e9 * MEMORY_MARGIN else LIMIT_GRACE_SECONDS)

    def poll(self) -> int | None:
        """Its exit status, once it has ended. Kills it if its grace is over, and any process that it leaves behind."""
        if time.monotonic() >= self._kill_at:
            self._tree.kill()
        if self._process.poll() is not None:
            self._tree.kill()
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            assert self._process.stdin is not None
            self._process.stdin.close()
        return self._process.returncode
