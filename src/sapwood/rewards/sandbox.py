"""Starts Python with a clean environment in a scratch folder, under bubblewrap where that works."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

_SYSTEM_FOLDERS = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache")
_SCRATCH_BYTES = 16_000_000


@cache
def bubblewrap() -> tuple[str, ...]:
    """The bwrap command prefix. Empty if bwrap is absent or, as in most containers, can't create namespaces."""
    if (program := shutil.which("bwrap")) is None:
        return ()
    readable = (part for path in (*_SYSTEM_FOLDERS, sys.base_prefix) for part in ("--ro-bind-try", path, path))
    scratch = ("--size", str(_SCRATCH_BYTES), "--tmpfs", "/scratch", "--chdir", "/scratch")
    isolated = ("--unshare-all", "--cap-drop", "ALL", "--die-with-parent", "--dev", "/dev")
    command = (program, *isolated, *readable, *scratch, "--remount-ro", "/dev", "--remount-ro", "/")
    works = subprocess.run([*command, *_python(), "-c", ""], env={}, capture_output=True).returncode == 0
    return command if works else ()


def _python() -> list[str]:
    """The command for an isolated Python that can import only the standard library."""
    return [str(Path(getattr(sys, "_base_executable", sys.executable)).resolve()), "-I", "-S", "-B"]


@contextmanager
def sandboxed(arguments: Sequence[str], given: bytes, keep_open: int) -> Iterator[subprocess.Popen[bytes]]:
    """Runs Python with `given` as stdin and a pipe as stdout. On exit, its whole process group is killed."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, tempfile.TemporaryFile() as source:
        source.write(given)
        source.seek(0)
        with subprocess.Popen(
            [*bubblewrap(), *_python(), *arguments],
            stdin=source,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=scratch,
            env={},
            pass_fds=[keep_open],
            start_new_session=True,
        ) as process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
