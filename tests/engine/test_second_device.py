import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(torch.cuda.is_available(), reason="it runs Triton's interpreter, and the real device is here")
@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_whole_runs_on_a_second_device_equal_the_cpus(tmp_path, marks):
    """In a process of their own, since a device can't be unregistered."""
    pytest.importorskip("triton")
    cases = Path(__file__).with_name("on_second_device.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--basetemp={tmp_path / 'cases'}", cases]
    done = subprocess.run([*command, "-m", marks], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
