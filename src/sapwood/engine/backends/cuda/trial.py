"""Runs the kernel checks in a child process, since a kernel that crashes leaves its process unable to use the GPU."""

import hashlib
import json
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import torch
import triton
from platformdirs import user_cache_path

from sapwood.engine.backends.cuda import kernel_checks
from sapwood.engine.backends.cuda.kernel_checks import ModelShape

TIMEOUT_SECONDS = 600


def kernel_failure(shape: ModelShape) -> str | None:
    """Why the kernels can't be used, or None.

    A pass is remembered for this card, these versions and this shape. A failure isn't: its cause, such as a missing C
    compiler or a full card, may be gone by the next run.
    """
    setup, given = describe_setup(shape.device), json.dumps(asdict(shape))
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    key = hashlib.sha256(repr((setup, given, sources)).encode()).hexdigest()
    record = user_cache_path("sapwood") / "kernel_trials" / key
    if os.path.exists(record):  # unlike `Path.exists`, it is False for a folder that can't be read
        return None
    if failure := _run_child(given):
        return f"{failure}, with {given}"
    with suppress(OSError):  # with a read-only home folder, the trial is run each time
        record.parent.mkdir(parents=True, exist_ok=True)
        record.touch()
    return None


def describe_setup(device: str) -> str:
    card = torch.cuda.get_device_properties(device)
    versions = f"torch {torch.__version__}, CUDA {torch.version.cuda}, Triton {triton.__version__}"
    return f"{card.name}, sm_{card.major}{card.minor}, {versions}"


def _run_child(given: str) -> str | None:
    command = [sys.executable, "-P", "-m", kernel_checks.__name__, given]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    try:
        done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return f"the kernels' trial didn't end in {TIMEOUT_SECONDS} s"
    if done.returncode < 0:
        return f"the kernels' trial was killed by signal {-done.returncode}"
    lines = done.stderr.strip().splitlines()
    cause = next((line for line in reversed(lines) if "Error: " in line), lines[-1] if lines else "no message")
    return f"the kernels' trial failed: {cause}" if done.returncode else None
