"""A stand-in for the `libero` package, with its layout and side effects. The arm is a point that actions move.

Task 0 of a suite succeeds once the point has gone 3 units, and the others never do. Each call is noted in `CALLS`.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

CALLS = []
ASSETS = ("articulated_objects", "scenes", "stable_hope_objects", "stable_scanned_objects", "textures")
_ROOT = """
import os
if not os.path.exists(os.environ.get("LIBERO_CONFIG_PATH", "") + "/config.yaml"):
    raise SystemExit("it would prompt")
_assets_path_cache = None
"""
task_maps = {
    suite: {
        number: SimpleNamespace(
            language=f"{suite[7:]} <b>{number}</b>",
            problem_folder=suite,
            bddl_file=f"{number}.bddl",
            init_states_file=f"{number}.pruned_init",
        )
        for number in range(10)
    }
    for suite in ("libero_spatial", "libero_10")
}


def write(folder):
    """Fixed start state `n` of task `t` is the position (0, t, n)."""
    files = {
        "libero/__init__.py": "",
        "libero/libero/__init__.py": _ROOT,
        "libero/libero/benchmark.py": "from libero_stand_in import task_maps",
        "libero/libero/envs/env_wrapper.py": "from libero_stand_in import ControlEnv",
        "robosuite/__init__.py": "",
        "robosuite/utils/errors.py": "class RandomizationError(Exception): pass",
        "libero_stand_in.py": Path(__file__).read_text(),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    for suite, tasks in task_maps.items():
        (starts := folder / "libero/libero/init_files" / suite).mkdir(parents=True)
        for number, task in tasks.items():
            torch.save(np.array([[0.0, number, n] for n in range(50)]), starts / task.init_states_file)
    for name in (*ASSETS, "turbosquid_objects"):
        (folder / "assets" / name).mkdir(parents=True)


class ControlEnv:
    def __init__(self, file, use_camera_obs, has_offscreen_renderer, hard_reset, ignore_done):
        assert Path(sys.modules["libero.libero"]._assets_path_cache, "scenes").is_dir()
        self.task, self.env, self.sim = int(Path(file).stem), self, self
        self.model, self.fixtures_dict = SimpleNamespace(site_rgba=np.zeros(4)), {}
        self.robots = [SimpleNamespace(gripper=SimpleNamespace(dof=1))]
        self._render_context_offscreen = None
        CALLS.append("build")

    def reset(self):
        if np.random.random() < 0.3:
            raise sys.modules["robosuite.utils.errors"].RandomizationError
        self.position = np.array([0.0, self.task, -np.random.random()])

    def get_sim_state(self):
        return self.position

    def set_init_state(self, state):
        self.position, self.steps = state.copy(), 0
        return self._sensors()

    def step(self, action):
        CALLS.append("idle" if action.tolist() == [0, 0, 0, 0, 0, 0, -1] else "step")
        self.position[0] += CALLS[-1] == "step"
        self.steps += 1
        return self._sensors(), 0.0, self.task == 0 and self.position[0] >= 3, {}

    def _sensors(self):
        turned = np.array([np.sin(2.0), 0, 0, np.cos(2.0)])
        return {"robot0_eef_pos": self.position, "robot0_eef_quat": turned, "robot0_gripper_qpos": np.array([7, 8])}

    def render(self, width, height, camera_name):
        """Black, but for the first pixel, which has the number of steps so far and tells the cameras apart."""
        CALLS.append("render")
        frame = np.zeros((height, width, 3), np.uint8)
        frame[0, 0] = self.steps % 256, camera_name == "agentview", camera_name == "robot0_eye_in_hand"
        return frame

    def close(self):
        CALLS.append("close")
