"""A stand-in for OmniGibson: RGBA tensors under a random robot name, and a reset that ignores its seed."""

import os
import secrets
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import torch

from omnigibson.macros import gm

example_config_path = str(Path(__file__).parent / "configs")
app = sim = None
IS_BATCHED = bool(os.environ.get("STAND_IN_BATCHED"))


def batched(value):
    if not IS_BATCHED:
        return value
    return [value] if isinstance(value, dict) else torch.tensor([value])


class Body:
    model, name, action_space = "r1pro", f"robot_{secrets.token_hex(3)}", gymnasium.spaces.Box(-9, 9, (1,))
    place = 0.0

    def load_state(self, state, serialized):
        self.place = float(state["root_link"]["pos"][0])

    def set_position_orientation(self, position, orientation):
        self.place = float(position[0])

    def keep_still(self):
        pass


class Environment:
    """The robot moves by the action, and succeeds when it passes the radio."""

    def __init__(self, configs):
        global app, sim
        assert gm.HEADLESS and not configs["env"]["automatic_reset"] and app is None
        app = sim = SimpleNamespace(update_handles=lambda: None, step_physics=lambda: None)
        self.config, self.robot, self.radio, self.initial = configs, Body(), Body(), (0.0, 5.0)
        self.task = SimpleNamespace(object_scope=batched({"radio.n.01_1": self.radio}))
        self.scene = SimpleNamespace(
            robots=[self.robot], update_initial_file=self.save, write_task_metadata=lambda key, data: None
        )

    def save(self):
        self.initial = self.robot.place, self.radio.place

    def observe(self):
        (robot,), name = self.config["robots"], self.robot.name
        size = robot["sensor_config"]["VisionSensor"]["sensor_kwargs"]["image_height"]
        frames = {"rgb": torch.tensor([1, 2, 3, 255], dtype=torch.uint8).expand(size, size, 4)}
        frames |= {"depth": torch.zeros(size, size)} if "depth" in robot["obs_modalities"] else {}
        readings = {f"{name}:{link}:Camera:0": frames for link in ("zed_link", "left_realsense_link")}
        if "proprio" in robot["obs_modalities"]:
            readings["proprio"] = torch.tensor([self.robot.place, self.radio.place, self.noise])
        return batched({name: readings})

    def reset(self, get_obs=True, **kwargs):
        (self.robot.place, self.radio.place), self.steps, self.noise = self.initial, 0, torch.rand(()).item()
        return self.observe(), {"obs_info": {}}

    def step(self, action, n_render_iterations=1):
        self.robot.place, self.steps = self.robot.place + action[self.robot.name].item(), self.steps + 1
        success = self.robot.place > self.radio.place
        is_late = self.steps >= self.config["task"]["termination_config"]["max_steps"]
        return self.observe(), *map(batched, (0.5, success, is_late, {"done": {"success": success}}))


def shutdown():
    print("closed the app", flush=True)
