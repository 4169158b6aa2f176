"""Links to drivers that this machine runs: in the trainer's process, or in a child of it."""

import os
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from sapwood.control.envs.driver import Driver
from sapwood.core.errors import InputError, SapwoodError

PATIENCE_SECONDS = 600.0
"""For any one reply. A simulator may take minutes to start."""


class InProcess:
    def __init__(self, make: Callable[[], Driver], size: int) -> None:
        self.size = size
        self._drivers = [make() for _ in range(size)]

    def ask(self, method: str, arguments: Mapping[int, Any]) -> None:
        self._results = [getattr(self._drivers[place], method)(argument) for place, argument in arguments.items()]

    def hear(self) -> Sequence[Any]:
        return self._results

    def close(self) -> None:
        for driver in self._drivers:
            driver.close()


class Worker:
    """It ends when its socket closes, so it doesn't outlive a trainer that is killed."""

    def __init__(self, make: Callable[[], Driver], size: int) -> None:
        self.size = size
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env=os.environ | {"OMP_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._pipe = Connection(ours.detach())
        self._pipe.send((sys.path, size, cloudpickle.dumps(make)))

    def ask(self, method: str, arguments: Mapping[int, Any]) -> None:
        with suppress(OSError):  # `hear` says what became of it
            self._pipe.send((method, arguments))

    def hear(self) -> Sequence[Any]:
        name = f"the simulator's worker (process {self._process.pid})"
        try:
            if not self._pipe.poll(PATIENCE_SECONDS):
                raise SapwoodError(f"{name} has not replied in {PATIENCE_SECONDS:.0f} s")
            reply = self._pipe.recv()
        except (EOFError, OSError):
            raise SapwoodError(f"{name} died with status {self._process.wait()}") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        self._pipe.close()
        try:
            self._process.wait(5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def _serve(pipe: Connection) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # sent to the whole group, and the trainer still has to save
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":  # or else waking one worker can pre-empt the trainer before it has asked the others
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    sys.path[:], size, make = pipe.recv()
    try:
        drivers = InProcess(cloudpickle.loads(make), size)
        try:
            while True:
                drivers.ask(*_next_request(pipe))
                pipe.send(drivers.hear())
        finally:
            drivers.close()
    except InputError as error:
        pipe.send(InputError(str(error)))
    except Exception:
        with suppress(OSError):
            pipe.send(SapwoodError(f"a simulator failed in its worker:\n{traceback.format_exc()}"))


def _next_request(pipe: Connection) -> Any:
    try:
        return pipe.recv()
    except (EOFError, OSError):
        sys.exit()


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
