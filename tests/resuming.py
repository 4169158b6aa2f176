"""Stops a run, and compares it with one that was never stopped."""

import os
import signal

import pytest

from sapwood import train
from sapwood.runs.run_folder import Run


def outcome(run):
    """All that must be the same however a run was broken off."""
    lines = [{name: value for name, value in line.items() if name != "step_seconds"} for line in run.metrics()]
    (weights,) = (run.checkpoints_folder / f"step_{len(lines):06d}").glob("*.safetensors")
    rollouts = {path.name: path.read_bytes() for path in (run.folder / "rollouts").iterdir()}
    return lines, run.evaluations(), rollouts, weights.read_bytes()


def stop_after(config, step, number=signal.SIGTERM):
    with pytest.raises(KeyboardInterrupt):
        train(config, on_step=lambda metrics: metrics["step"] == step and os.kill(os.getpid(), number))
    return Run(config.output_dir)
