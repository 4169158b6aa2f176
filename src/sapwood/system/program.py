"""Runs another program to its end. Nothing that it starts outlives it, or this process, even one that is killed."""

import asyncio
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

from sapwood.system.process_tree import ProcessTree

_KILL_GROUP_AT_END_OF_INPUT = 'read line; kill -s KILL -- "-$0"'


@dataclass(frozen=True)
class Ended:
    status: int
    stdout: str
    stderr: str
    is_cut: bool
    """Whether `stdout` is only the end of what the program printed."""


async def run_program(
    arguments: Sequence[str], stdin: str, folder: Path, environment: Mapping[str, str], max_bytes: int
) -> Ended:
    """Cancelling it kills the program. Its streams are files, since a child that it left could hold a pipe open."""
    with ExitStack() as files:
        given, out, err = (files.enter_context(tempfile.TemporaryFile()) for _ in range(3))
        given.write(stdin.encode())
        given.seek(0)
        with ExitStack() as processes:
            process = processes.enter_context(
                subprocess.Popen(
                    arguments, stdin=given, stdout=out, stderr=err, cwd=folder, env=environment, start_new_session=True
                )
            )
            processes.callback(_kill, process)
            watcher = ["/bin/sh", "-c", _KILL_GROUP_AT_END_OF_INPUT, str(process.pid)]
            processes.enter_context(
                subprocess.Popen(watcher, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True)
            )
            processes.callback(_kill, process)  # before the watcher does, while its descendants can still be found
            status = await _wait(process)
        return Ended(status, _tail(out, max_bytes), _tail(err, max_bytes), out.tell() > max_bytes)


async def _wait(process: subprocess.Popen[bytes]) -> int:
    status: Future[int] = Future()
    status.set_running_or_notify_cancel()
    threading.Thread(target=lambda: status.set_result(process.wait()), name="program", daemon=True).start()
    return await asyncio.wrap_future(status)


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None:
        with suppress(psutil.Error):
            ProcessTree(process.pid).kill()  # with those that have left its process group
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


def _tail(file: IO[bytes], max_bytes: int) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - max_bytes))
    return file.read(max_bytes).decode(errors="replace")
