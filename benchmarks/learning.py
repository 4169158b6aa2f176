"""What the benchmarks of learning share: a timed `sapwood train`, and its held-out rewards row by row."""

import subprocess
import sys
import time
from pathlib import Path

from sapwood.core.figures import number
from sapwood.runs.held_out import inline_rewards
from sapwood.runs.intervals import paired_gain
from sapwood.runs.run_folder import Run

CONFIGS = Path(__file__).parents[1] / "configs/rl"


def trained(config: Path, folder: Path, *overrides: str) -> tuple[Run, float]:
    """The run, and the minutes that its whole command took. One that is already in `folder` is kept."""
    timing = folder.with_suffix(".minutes")
    if not timing.exists():
        began = time.perf_counter()
        command = [sys.executable, "-m", "sapwood", "train", config, f"output_dir={folder}", *overrides]
        subprocess.run(command, check=True, stdout=sys.stderr)
        timing.write_text(str((time.perf_counter() - began) / 60))
    return Run(folder), float(timing.read_text())


def difference(before: list[float], after: list[float]) -> str:
    """The mean change over the same rows, with its 95% interval."""
    gain = paired_gain(dict(enumerate(before)), dict(enumerate(after)))
    return number(gain.mean, gain.low, gain.high)


def by_row(run, step: int) -> list[float]:
    """The rewards in the order of the test file."""
    rewards = inline_rewards(run, step).rewards
    return [rewards[task] for task in sorted(rewards)]
