"""Lets OSMesa, MuJoCo's software renderer, share a process with a model."""

import importlib
import importlib.util
import os
import sys


def prepare_for_osmesa() -> None:
    """Call it before MuJoCo is imported. A simulator's worker has no torch, and needs nothing.

    PyOpenGL makes the symbols of OSMesa's LLVM global. Triton has its own LLVM, and crashes the process if it is
    imported after that, as transformers and torch's optimizers import it even on a CPU.
    """
    will_load = os.environ.get("MUJOCO_GL", "").lower() == "osmesa" and "OpenGL.platform" not in sys.modules
    if will_load and "torch" in sys.modules and importlib.util.find_spec("triton"):
        importlib.import_module("triton")
