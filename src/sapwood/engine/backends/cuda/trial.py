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
from sapwood.engine.backends.cuda.model_shape import ModelShape
from sapwood.system.files import write_atomically

TIMEOUT_SECONDS = 600


class _TrialError(Exception):
    pass


def kernel_failure(shape: ModelShape) -> str | None:
    """Why the kernels can't be used, or None.

    A verdict on their numbers is remembered for this card, these versions and this shape. An error isn't: its cause,
    such as a missing C compiler or a full card, may be gone by the next run.
    """
    setup, given = describe_setup(shape.device), json.dumps(asdict(shape))
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    key = hashlib.sha256(repr((setup, given, sources)).encode()).hexdigest()
    record = user_cache_path("sapwood") / "kernel_trials" / key
    if os.path.exists(record):  # unlike `Path.exists`, it is False for a folder that can't be read
        mismatch = json.loads(record.read_text())
    else:
        try:
            mismatch = _first_mismatch(shape, given)
        except _TrialError as error:
            return f"the kernels' trial {error}, with {given}"
        with suppress(OSError):  # with a read-only home folder, the trial is run each time
            write_atomically(record, json.dumps(mismatch))
    return mismatch and f"{mismatch}, with {given}"


def describe_setup(device: str) -> str:
    card = torch.cuda.get_device_properties(device)
    versions = f"torch {torch.__version__}, CUDA {torch.version.cuda}, Triton {triton.__version__}"
    return f"{card.name}, sm_{card.major}{card.minor}, {versions}"


def _first_mismatch(shape: ModelShape, given: str) -> str | None:
    command = [sys.executable, "-P", "-m", kernel_checks.__name__, given]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    try:
        done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise _TrialError(f"didn't end in {TIMEOUT_SECONDS} s") from None
    if done.returncode == kernel_checks.NO_DEVICE:  # a card in exclusive mode serves only this process
        return kernel_checks.first_mismatch(shape)
    if done.returncode < 0:
        raise _TrialError(f"was killed by signal {-done.returncode}")
    if done.returncode:
        lines = done.stderr.strip().splitlines() or ["no message"]
        raise _TrialError(f"failed: {next((line for line in reversed(lines) if 'Error: ' in line), lines[-1])}")
    return json.loads(done.stdout.splitlines()[-1])
