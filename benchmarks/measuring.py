"""Runs one measurement in a process of its own, and describes the machine."""

import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from statistics import median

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
) -> dict:
    print("running", script, *arguments, file=sys.stderr)
    done = subprocess.run(
        [python, Path(__file__).with_name(script), *map(str, arguments)],
        env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"} | (environment or {}),
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    result = json.loads([line for line in done.stdout.splitlines() if line.startswith('{"')][-1])
    return result | {name: result[name][warm_up:] for name in _BY_STEP if name in result}


def spread(seconds: list[float]) -> str:
    return f"{median(seconds):.3g}" + f" ({min(seconds):.3g} to {max(seconds):.3g})" * (len(seconds) > 1)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.processor()}, {os.cpu_count()} cores"
