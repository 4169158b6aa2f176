"""Runs one measurement in a process of its own, and describes the machine."""

import json
import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from statistics import median
from subprocess import PIPE

import psutil

from sapwood.system.memory import MMAP_BYTES, TRIM_BYTES

# A peer gets the allocator settings that `sapwood train` gives itself.
PEER_ENVIRONMENT = {
    "GLIBC_TUNABLES": f"glibc.malloc.mmap_threshold={MMAP_BYTES}:glibc.malloc.trim_threshold={TRIM_BYTES}"
}
_BY_STEP = ("seconds", "sampling_seconds", "tokens_sampled")


def measure(
    script: str,
    *arguments: object,
    environment: dict[str, str] | None = None,
    warm_up: int = 1,
    python: str = sys.executable,
    timeout: float | None = None,
) -> dict:
    print("running", script, *arguments, file=sys.stderr)
    command = [python, Path(__file__).with_name(script), *map(str, arguments)]
    variables = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"} | (environment or {})
    with subprocess.Popen(command, env=variables, stdout=PIPE, stderr=PIPE, text=True) as child:
        try:
            output, errors = child.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            for process in (*psutil.Process(child.pid).children(recursive=True), child):  # vLLM's engine is another
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            raise
    if child.returncode:
        sys.exit(output + errors)
    result = json.loads([line for line in output.splitlines() if line.startswith('{"')][-1])
    return result | {name: result[name][warm_up:] for name in _BY_STEP if name in result}


def spread(seconds: list[float]) -> str:
    return f"{median(seconds):.3g}" + f" ({min(seconds):.3g} to {max(seconds):.3g})" * (len(seconds) > 1)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.processor()}, {os.cpu_count()} cores"
