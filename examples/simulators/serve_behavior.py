"""Serves one BEHAVIOR-1K activity to Sapwood's `remote` environment. See docs/guides/robots.md.

It is written against the source of OmniGibson 3, with one scene or batched, and has not been run in it.
"""

import argparse
import json
import random
import traceback
from pathlib import Path

import bridge
import numpy as np
import omnigibson as og
import torch
import yaml
from omnigibson.macros import gm
from omnigibson.utils.python_utils import recursively_convert_to_torch

import sapwood

FRAME_SIZE = 224
SETTLING_STEPS = 25


class Behavior:
    """One robot in one scene, as `bridge.Bridge` needs it. `starts` are files of the activity's objects' states."""

    def __init__(self, env, starts):
        if len(env.scene.robots) != 1:
            raise sapwood.InputError(f"the scene must have one robot, and has {len(env.scene.robots)}")
        self._env, self._starts, self._robot = env, starts, env.scene.robots[0]
        self.action_space, self._loaded = self._robot.action_space, None

    def reset(self, seed):
        """OmniGibson ignores a seed, and draws from the global generators."""
        if self._starts:
            own = self._starts[seed % 2 :: 2]  # Sapwood trains on even seeds and evaluates on odd ones
            self._load_start(own[seed // 2 % len(own)])
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        return self._parts(self._env.reset()[0])

    def step(self, action):
        observation, reward, terminated, truncated, info = self._env.step({self._robot.name: torch.as_tensor(action)})
        return self._parts(observation), reward, terminated, truncated, _only(info)["done"]["success"]

    def _load_start(self, path):
        """Makes the file's state the one that the scene resets to."""
        if path == self._loaded:
            return
        self._env.reset()  # or the last episode's joints and grasps would become part of the start
        states, scene = recursively_convert_to_torch(json.loads(path.read_text())), self._env.scene
        objects = _only(self._env.task.object_scope)
        if poses := states.pop("robot_poses", None):
            by_model = {model.lower(): own for model, own in poses.items()}
            model = (getattr(self._robot, "model", None) or self._robot.model_name).lower()
            pose = by_model["robot" if "robot" in by_model else model][0]
            self._robot.set_position_orientation(pose["position"], pose["orientation"])
            scene.write_task_metadata(key="robot_poses", data=poses)  # the task's reset places the robot by this
        for name, state in states.items():
            objects[name].load_state(state, serialized=False)
        og.sim.update_handles()
        bodies = [objects[name] for name in states if hasattr(objects[name], "keep_still")]  # not fluids or dust
        for _ in range(SETTLING_STEPS):
            og.sim.step_physics()
            for body in (self._robot, *bodies):
                body.keep_still()
        scene.update_initial_file()
        self._loaded = path

    def _parts(self, observation):
        """A robot's sensor is named ROBOT:LINK:Camera:0, and the robot's name may be random, so it is left out."""
        parts = {}
        for owner, readings in _only(observation).items():
            for name, reading in readings.items():
                if not isinstance(reading, dict):
                    parts[name if owner == self._robot.name else f"{owner}.{name}"] = reading
                    continue
                sensor = name.removeprefix(f"{owner}:").removesuffix(":Camera:0")
                for modality, value in reading.items():
                    parts |= {sensor: value[..., :3]} if modality == "rgb" else {f"{sensor}.{modality}": value}
        return parts


def _only(value):
    """Versions of OmniGibson that can hold several scenes give a list, with an item for each."""
    return value[0] if isinstance(value, list) else value


def read_config(options):
    config = yaml.safe_load((options.config or Path(og.example_config_path) / "r1pro_behavior.yaml").read_text())
    env, scene, task = (config.setdefault(section, {}) for section in ("env", "scene", "task"))
    if not options.config:  # the example has depth and no joints, and loads only its own activity's rooms
        (robot,) = config["robots"]
        robot["obs_modalities"] = ["rgb", "proprio"]
        robot["sensor_config"]["VisionSensor"]["sensor_kwargs"] |= dict.fromkeys(
            ("image_height", "image_width"), FRAME_SIZE
        )
        env["external_sensors"], task["include_obs"] = None, False
        if options.activity or options.scene:
            scene["load_room_types"] = None
    env |= {"automatic_reset": False, "flatten_obs_space": False, "flatten_action_space": False}
    if env.get("num_envs", 1) != 1:
        raise sapwood.InputError("an address serves one environment, so the config's env.num_envs must be 1")
    scene |= {"scene_model": options.scene} if options.scene else {}
    task |= {"activity_name": options.activity} if options.activity else {}
    if options.max_steps:
        task.setdefault("termination_config", {})["max_steps"] = options.max_steps
    return config


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, help="OmniGibson's YAML. By default, its r1pro_behavior.yaml")
    parser.add_argument("--activity", help="such as turning_on_radio")
    parser.add_argument("--scene", help="one that the activity was sampled in, such as house_double_floor_lower")
    parser.add_argument("--starts", type=Path, help="a folder of the activity's *-tro_state.json files")
    parser.add_argument("--max_steps", type=int, help="an episode's time limit")
    bridge.add_options(parser)
    options = parser.parse_args()
    bridge.require_key(parser)
    starts = sorted(options.starts.glob("*-tro_state.json")) if options.starts else []
    if options.starts and len(starts) < 2:
        parser.error(f"{options.starts} needs two *-tro_state.json files or more: some to train on, some to hold out")
    if not starts:
        print("Without --starts every episode has the same objects in the same places, in evaluation too.", flush=True)
    config = read_config(options)
    options.instruction = options.instruction or config["task"].get("activity_name", "").replace("_", " ")

    # These are read at launch, which making the environment does.
    gm.HEADLESS, gm.RENDER_VIEWER_CAMERA, gm.USE_GPU_DYNAMICS = True, False, False
    gm.ENABLE_OBJECT_STATES = gm.ENABLE_TRANSITION_RULES = True
    try:
        bridge.serve(Behavior(og.Environment(configs=config), starts), options)
    except Exception:
        traceback.print_exc()  # first, since shutting down may end the process
        raise SystemExit(1) from None
    finally:
        if og.app is not None:
            og.shutdown()


if __name__ == "__main__":
    main()
