"""The user's code in the run. Only the driver's host has this file. It pauses on request, so that faults meet work."""

import time
import zlib
from pathlib import Path


def pause_if_asked(point):
    request = Path("/tmp", f"pause-{point}")
    if request.exists():
        Path("/tmp", f"paused-{point}").touch()
    while request.exists():
        time.sleep(0.05)


def reward(completions, trainer_state, **kwargs):
    """Any change in a reply changes its reward, and every group has a gradient."""
    pause_if_asked(f"reward-{trainer_state.global_step + 1}")
    return [zlib.crc32(repr(completion).encode()) / 2**32 for completion in completions]


def loss(batch):
    pause_if_asked("loss")
    return -batch.ratio * batch.advantages
