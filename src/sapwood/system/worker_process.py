"""`WorkerProcess`: user code in a child process, the only way to stop it whatever it is doing."""

import asyncio
import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

import psutil

from sapwood.core.errors import InputError, SapwoodError
from sapwood.system.durable_streams import protect_streams
from sapwood.system.exits import report_of, user_code
from sapwood.system.secrets import remember_secrets, remembered_secrets
from sapwood.system.streams import guard_streams

ORPHAN_SECONDS = 2.0
"""The parent kills a child whose request is overdue. If the parent has died, the child ends itself this much later."""


class ChildExitedError(SapwoodError):
    pass


class WorkerProcess:
    """`recipe` is a pickled function that gives a context manager. The child enters it, and calls what it yields.

    Requests are numbered, so a late reply to one that was abandoned is never taken for the next one's.
    """

    def __init__(self, name: str, recipe: bytes, variables: Mapping[str, str] | None = None) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", __name__, str(theirs.fileno())],
                env={**os.environ, **(variables or {})},
                stdin=subprocess.DEVNULL,
                stdout=2,  # what it prints must not mix with a command's own output
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # it gets no Ctrl-C from the terminal, and can be killed as a group
            )
        self._name, self._number = f"{name} (process {self._process.pid})", 0
        _send(self._pipe, sys.path, recipe, name, os.getpid(), remembered_secrets())

    def send(self, arguments: tuple[Any, ...] | None, seconds: float) -> None:
        """Sends a request. With `arguments=None` it is a ping, whose reply shows that the child has started."""
        self._number, self._seconds, self._deadline = self._number + 1, seconds, time.monotonic() + seconds
        _send(self._pipe, self._number, arguments, seconds)

    def recv(self) -> Any:
        """The reply to the last request. It raises the child's error, `TimeoutError` or `ChildExitedError`."""
        while self._pipe.poll(max(0.0, self._deadline - time.monotonic())):
            if reply := self._read():
                return reply[0]
        raise TimeoutError(f"{self._name} has not replied in {self._seconds:g} s")

    async def call(self, arguments: tuple[Any, ...] | None, seconds: float) -> Any:
        """`send` and `recv`, without blocking the event loop while the child works."""
        self.send(arguments, seconds)
        loop, readable, descriptor = asyncio.get_running_loop(), asyncio.Event(), self._pipe.fileno()
        loop.add_reader(descriptor, readable.set)
        try:
            async with asyncio.timeout(seconds):
                while not (self._pipe.poll() and (reply := self._read())):
                    readable.clear()
                    await readable.wait()
        except TimeoutError:  # the reply may have come in time, while something else blocked the event loop
            if not (self._pipe.poll() and (reply := self._read())):
                raise
        finally:
            loop.remove_reader(descriptor)
        return reply[0]

    def _read(self) -> list[Any]:
        """Reads one reply. Returns `[result]`, or `[]` if it was the reply to an earlier request."""
        try:
            number, result, error = self._pipe.recv()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            raise ChildExitedError(f"{self._name} died with status {self._process.returncode}") from None
        if error and number == self._number:
            raise error
        return [result] * (number == self._number)

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def close(self, grace_seconds: float = 0.0) -> None:
        """The child exits when its socket closes. After `grace_seconds`, its whole process group is killed."""
        self._pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_seconds)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def _send(pipe: Connection, *message: Any) -> None:
    with suppress(OSError):  # the next read finds that the other side has gone
        pipe.send_bytes(pickle.dumps(message))  # `pipe.send` would put tensors in shared memory


def _end_with(parent: int) -> None:
    """Ends the threads and children that user code has left, once `parent` has died or this process exits."""
    group = os.getpid()

    def kill_others() -> None:
        """It doesn't ask if the parent is alive: a dying parent's socket closes before its children are orphans."""
        for pid in psutil.pids() if os.getpid() == group else ():
            with suppress(ProcessLookupError, PermissionError):
                if pid not in (0, group) and os.getpgid(pid) == group:
                    os.kill(pid, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        time.sleep(ORPHAN_SECONDS)  # for a simulator to close
        os.killpg(group, signal.SIGKILL)

    atexit.register(kill_others)
    threading.Thread(target=watch, name="parent", daemon=True).start()


def _serve(pipe: Connection) -> None:
    os.set_inheritable(pipe.fileno(), False)
    os.register_at_fork(after_in_child=pipe.close)  # a fork that held it open would hide this process's death
    with suppress(EOFError, OSError), ExitStack() as exits:
        (sys.path[:], recipe, name, parent, secrets), handler = pipe.recv(), None
        _end_with(parent)
        remember_secrets(secrets)
        protect_streams()
        guard_streams()
        while True:
            number, arguments, seconds = pipe.recv()
            result, error = None, None
            signal.setitimer(signal.ITIMER_REAL, seconds + ORPHAN_SECONDS)  # SIGALRM kills even inside C code
            try:
                with user_code("your code", passes=()):
                    handler = handler or exits.enter_context(pickle.loads(recipe)())
                    result = None if arguments is None else handler(*arguments)
            except Exception as failure:  # as text, since the parent may lack its class
                error = SapwoodError(f"{name} failed:\n{report_of(failure)}")
                error = InputError(str(failure)) if isinstance(failure, InputError) else error
            signal.setitimer(signal.ITIMER_REAL, 0)
            _send(pipe, number, result, error)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv.pop())))  # the user's code may parse the arguments
