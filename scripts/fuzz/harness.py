"""`Child`: runs a target's inputs in another process, and watches its time and memory."""

import gc
import importlib
import multiprocessing
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass

import psutil

REFUSAL_SECONDS, REFUSAL_MEGABYTES = 2, 200
HANG_SECONDS, RUNAWAY_MEGABYTES = 20, 2000
POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Outcome:
    kind: str
    """`accepted`, `refused`, `crashed` or `hung`."""
    detail: str
    seconds: float
    megabytes: float
    """The most that the memory of the child and its own children grew by."""

    @property
    def fault(self) -> str:
        is_costly = self.seconds >= REFUSAL_SECONDS or self.megabytes >= REFUSAL_MEGABYTES
        if self.kind == "accepted" or (self.kind == "refused" and not is_costly):
            return ""
        return f"{self.kind} after {self.seconds:.1f} s and {self.megabytes:.0f} MB: {self.detail}"


class Child:
    def __init__(self, target: str) -> None:
        self._target = target

    def __enter__(self) -> "Child":
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(self._target, theirs))
        self._process.start()
        theirs.close()
        self._pipe.recv()
        return self

    def __exit__(self, *error: object) -> None:
        for process in self._family():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.join()

    def run(self, value: object) -> Outcome:
        before, start, growth, reply = self._megabytes(), time.monotonic(), 0.0, None
        self._pipe.send(value)
        while reply is None:
            try:
                reply = self._pipe.recv() if self._pipe.poll(POLL_SECONDS) else None
            except (EOFError, OSError):
                self._process.join()
                reply = "crashed", f"the process ended with status {self._process.exitcode}"
            seconds, growth = time.monotonic() - start, max(growth, self._megabytes() - before)
            if reply is None and (seconds > HANG_SECONDS or growth > RUNAWAY_MEGABYTES):
                reply = "hung", "it was killed"
        if reply[0] == "hung" or not self._process.is_alive():
            self.__exit__()
            self.__enter__()
        return Outcome(*reply, seconds, growth)

    def _family(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            return [child := psutil.Process(self._process.pid), *child.children(recursive=True)]
        return []

    def _megabytes(self) -> float:
        total, commands = 0, []
        for process in self._family():
            with suppress(psutil.NoSuchProcess):
                commands.append(process.cmdline())
                # Between its fork and its exec, a process has its parent's command, and reports its parent's memory.
                total += process.memory_info().rss if len(commands) == 1 or commands[-1] != commands[0] else 0
        return total / 1e6


def _serve(name: str, pipe) -> None:
    target = importlib.import_module(name)
    getattr(target, "warm_up", lambda: None)()
    gc.freeze()  # a full collection of what was loaded would be charged to one input
    pipe.send("ready")
    while True:
        value = pipe.recv()
        try:
            target.run(value)
        except target.REFUSALS as refusal:
            pipe.send(("refused", str(refusal)[:200]))
        except BaseException as error:  # a panic in Rust is no `Exception`
            place = traceback.extract_tb(error.__traceback__)[-1]
            pipe.send(("crashed", f"{type(error).__name__}: {error!s:.200} ({place.filename}:{place.lineno})"))
        else:
            pipe.send(("accepted", ""))
