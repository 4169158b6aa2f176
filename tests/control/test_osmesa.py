"""A simulator that draws with OSMesa in the trainer's own process, which then loads a model."""

import ctypes.util
import importlib.util
import os
import subprocess
import sys

import pytest

ASSETS = os.environ.get("SAPWOOD_TEST_LIBERO_ASSETS")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "renderer"),
    [({"name": "metaworld", "task": "reach-v3"}, "osmesa"), ({"name": "libero", "suite": 10, "assets": ASSETS}, "")],
    ids=["metaworld", "libero"],
)
def test_triton_can_be_imported_after_a_simulator_has_loaded_osmesa(env, renderer):
    is_there = all(map(importlib.util.find_spec, ("triton", env["name"]))) and all(env.values())
    if not (is_there and ctypes.util.find_library("OSMesa")):
        pytest.skip(f"needs Triton, OSMesa and {env['name']} with any assets")
    script = (
        f"import torch; from sapwood.config.choice import EnvChoice; EnvChoice.parse({env}).bind()().open(1, False); "
        "import triton"
    )
    ended = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"MUJOCO_GL": renderer}, capture_output=True
    )
    assert ended.returncode == 0, ended.stderr
