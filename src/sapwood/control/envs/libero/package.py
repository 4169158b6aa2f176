"""Imports the `libero` package without its prompts and files in the home folder, and reads its tasks and assets."""

import ctypes.util
import importlib
import importlib.util
import os
import pickle
import re
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sapwood.core.errors import InputError
from sapwood.system.osmesa import prepare_for_osmesa

STARTS = 50
"""How many fixed start states the benchmark has for each task."""
ASSETS_ON_HUB = "lerobot/libero-assets"
_ASSET_FOLDERS = (
    "articulated_objects",
    "scenes",
    "stable_hope_objects",
    "stable_scanned_objects",
    "textures",
    "turbosquid_objects",
)
_HOW_TO_RENDER = (
    "On a GPU it needs the driver's EGL library (libEGL_nvidia; in a container, NVIDIA_DRIVER_CAPABILITIES=all). "
    "Without one, install libosmesa6. MUJOCO_GL=egl or MUJOCO_GL=osmesa chooses."
)


@dataclass(frozen=True, eq=False)
class Task:
    instruction: str
    scene_file: Path
    starts: NDArray[np.float64]
    """[STARTS, numbers]: MuJoCo's time, positions and velocities."""
    max_steps: int


def import_root() -> Any:
    """On its first import the package asks a question and writes `~/.libero`, unless it is shown a config."""
    if "libero.libero" not in sys.modules:
        before = os.environ.get("LIBERO_CONFIG_PATH")
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.yaml").write_text("{}")
            os.environ["LIBERO_CONFIG_PATH"] = folder
            try:
                importlib.import_module("libero.libero")
            finally:
                del os.environ["LIBERO_CONFIG_PATH"]
                os.environ.update({} if before is None else {"LIBERO_CONFIG_PATH": before})
    root = sys.modules["libero.libero"]
    if not hasattr(root, "_assets_path_cache"):
        raise InputError(f'{Path(root.__path__[0])} is not from hf-libero. Replace it: pip install "sapwood[libero]"')
    return root


def read_tasks(chosen: Iterable[tuple[str, int, int]]) -> list[Task]:
    """`chosen` has each task's suite, its number there and its step limit."""
    folder = Path(import_root().__path__[0])
    suites, tasks = importlib.import_module("libero.libero.benchmark").task_maps, []
    for suite, number, max_steps in chosen:
        task = list(suites[f"libero_{suite}"].values())[number]
        starts = _read_starts(folder / "init_files" / task.problem_folder / task.init_states_file)
        tasks.append(
            Task(task.language, folder / "bddl_files" / task.problem_folder / task.bddl_file, starts, max_steps)
        )
    return tasks


def _read_starts(path: Path) -> NDArray[np.float64]:
    """The file is a pickle of one array, written under NumPy 1's module names."""
    import torch

    rebuild: Any = np.empty(0).__reduce__()[0]
    allowed = [(rebuild, "numpy.core.multiarray._reconstruct"), rebuild, np.ndarray, np.dtype, np.dtypes.Float64DType]
    try:
        with torch.serialization.safe_globals(allowed):
            starts = torch.load(path, weights_only=True)
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
        raise InputError(f"can't read {path} as a plain array of start states ({type(error).__name__})") from None
    if not (isinstance(starts, np.ndarray) and starts.ndim == 2 and len(starts) == STARTS):
        raise InputError(f"{path} must hold an array of {STARTS} start states")
    return starts


def find_assets(folder: Path | None) -> Path:
    """The meshes and textures, which the package lacks. Those from the hub are kept in its cache, as models are."""
    if folder is None:
        from huggingface_hub import snapshot_download

        try:
            folder = Path(snapshot_download(ASSETS_ON_HUB, repo_type="dataset"))
        except Exception as error:  # the hub's HTTP library differs between its versions
            raise InputError(
                f"can't download LIBERO's assets, the hub's data set {ASSETS_ON_HUB} ({type(error).__name__}). "
                "Check the network, or set env.assets to a folder that holds a copy."
            ) from error
    if missing := [name for name in _ASSET_FOLDERS if not (folder / name).is_dir()]:
        raise InputError(f"{folder} has no folder {missing[0]}. env.assets must be a whole copy of {ASSETS_ON_HUB}.")
    return folder.absolute()


def import_simulator(assets: Path, renders: bool) -> Any:
    """The package's `ControlEnv` class, which will read these assets."""
    import_root()._assets_path_cache = str(assets)  # noqa: SLF001 (its config's `assets` entry is never read)
    if sys.platform == "linux" and "robosuite" not in sys.modules:
        _choose_renderer(renders)
        prepare_for_osmesa()
    _silence_robosuite()
    try:
        return importlib.import_module("libero.libero.envs.env_wrapper").ControlEnv
    except (ImportError, AttributeError, OSError) as error:  # PyOpenGL reports a missing library as an AttributeError
        is_opencv = re.search(r"libGL\.|libglib|libgthread", str(error))
        advice = "OpenCV needs libgl1 and libglib2.0-0." if is_opencv else renderer_advice()
        raise InputError(f"can't import LIBERO's simulator: {error}. {advice}") from error


def renderer_advice() -> str:
    return f"MUJOCO_GL is {os.environ.get('MUJOCO_GL', 'not set')}. {_HOW_TO_RENDER}"


def _choose_renderer(renders: bool) -> None:
    """robosuite would choose EGL everywhere, and loads its library even if nothing is drawn."""
    if not os.environ.get("MUJOCO_GL"):
        if Path("/dev/nvidiactl").exists() and ctypes.util.find_library("EGL_nvidia"):
            os.environ["MUJOCO_GL"] = "egl"
        elif ctypes.util.find_library("OSMesa"):
            os.environ["MUJOCO_GL"] = "osmesa"
        elif renders:
            raise InputError(f"LIBERO has nothing to draw its frames with. {_HOW_TO_RENDER}")
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # as in a cluster's worker with no GPU; robosuite can't parse it
        os.environ.setdefault("MUJOCO_EGL_DEVICE_ID", "0")


def _silence_robosuite() -> None:
    """Without a settings file, robosuite warns three times and opens /tmp/robosuite.log, which one user may own."""
    found = None if "robosuite" in sys.modules else importlib.util.find_spec("robosuite")
    if found and found.origin and not Path(found.origin).with_name("macros_private.py").exists():
        settings = sys.modules["robosuite.macros_private"] = ModuleType("robosuite.macros_private")
        vars(settings)["FILE_LOGGING_LEVEL"] = None
