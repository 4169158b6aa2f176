"""The `libero` environment in the real simulator. docs/guides/libero.md says how to run these."""

import importlib
import importlib.util
import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file
from scipy.spatial.transform import Rotation

from sapwood.control.envs.libero.env import SUITES, LiberoEnv
from sapwood.control.envs.libero.package import import_simulator, read_tasks
from sapwood.control.envs.spaces import decode_instructions
from sapwood.runs.run_folder import Run

ASSETS, ROOT = os.environ.get("SAPWOOD_TEST_LIBERO_ASSETS"), Path(__file__).parents[2]
IS_THERE = ASSETS and importlib.util.find_spec("libero")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not IS_THERE, reason="needs [libero] and SAPWOOD_TEST_LIBERO_ASSETS"),
]
ACTIONS = torch.rand(2, 5, 7, generator=torch.Generator().manual_seed(0)) * 2 - 0.8
CAMERAS = {"images.image": "agentview", "images.wrist_image": "robot0_eye_in_hand"}


def opened(rows=1, **options):
    env = LiberoEnv(assets=Path(ASSETS), **options)
    env.open(rows, renders=False)
    return closing(env)


def played(env, seed):
    """The first row's observation at each decision."""
    seen, lengths = [env.reset({0: seed})], [5] + [0] * (env.count - 1)
    seen += [env.step(chunk.expand(env.count, 5, 7), lengths).observations for chunk in ACTIONS]
    return [{name: part[0].numpy() for name, part in each.items()} for each in seen]


def upstream(suite, number, seed, start):
    """The same, by the calls that openpi and OpenVLA make. `NAME now` is a frame drawn after the step has ended."""
    import_simulator(Path(ASSETS), renders=True)
    root = Path(importlib.import_module("libero.libero").__path__[0])
    task = importlib.import_module("libero.libero.benchmark").get_benchmark(suite)().get_task(number)
    kind, scene = importlib.import_module("libero.libero.envs").OffScreenRenderEnv, root / "bddl_files" / suite
    with closing(kind(bddl_file_name=scene / task.bddl_file, camera_heights=256, camera_widths=256)) as env:
        env.env.object_property_initializers.clear()  # each rebuild adds them again, and each takes a random number
        env.seed(seed)
        env.reset()
        env.set_init_state(env.get_sim_state() if start is None else start)
        seen = []
        for chunk in ([[0, 0, 0, 0, 0, 0, -1]] * 10, *ACTIONS.clamp(-1, 1).tolist()):
            *_, raw = (env.step(action)[0] for action in chunk)
            frames = {name: raw[f"{camera}_image"][::-1, ::-1] for name, camera in CAMERAS.items()}
            now = {f"{name} now": env.sim.render(256, 256, camera_name=x)[::-1, ::-1] for name, x in CAMERAS.items()}
            seen.append(raw | frames | now)
    return task.language, seen


@pytest.mark.parametrize("seed", [2 * 34 + 1, 1000 * 2 + 8], ids=["fixed", "random"])
def test_observations_equal_the_packages_own_after_other_episodes_and_beside_other_scenes(seed):
    """Both seeds are of task 4, whose bowl starts in a drawer. The odd one is its fixed start 3."""
    with opened(rows=2, suite=("spatial",)) as env:
        played(env, 8)
        env.reset({1: 0})
        env.reset({1: 2})
        ours = played(env, seed)
    start = read_tasks([("spatial", 4, 1)])[0].starts[3] if seed % 2 else None
    instruction, theirs = upstream("libero_spatial", 4, 7 if seed % 2 else seed, start)
    for own, plain in zip(ours, theirs, strict=True):
        assert decode_instructions(own["instruction"][None]) == [instruction]
        state = own["state"]
        assert (state[[0, 1, 2, 6, 7]] == np.float32([*plain["robot0_eef_pos"], *plain["robot0_gripper_qpos"]])).all()
        assert Rotation.from_rotvec(state[3:6]).as_quat() == pytest.approx(plain["robot0_eef_quat"], abs=1e-5)
        for name in CAMERAS:
            assert (own[name] == plain[f"{name} now"]).all()
            assert np.abs(own[name].astype(int) - plain[name]).mean() < 4  # its own is drawn 2 ms earlier
    assert np.abs(ours[1]["images.wrist_image"].astype(int) - ours[2]["images.wrist_image"]).mean() > 10


def test_a_lit_stove_is_a_success_and_leaves_no_trace_in_the_next_episode():
    with opened(suite=("goal",), tasks=(7,), image_size=128) as env:
        before = played(env, 1)
        assert decode_instructions(before[0]["instruction"][None]) == ["turn on the stove"]
        env.links[0]._drivers[0]._env._scene._env.sim.data.set_joint_qpos("flat_stove_1_button", 1.5)
        steps = env.step(ACTIONS[:1], [5])
        assert [x.item() for x in (steps.steps, steps.rewards, steps.terminated, steps.success)] == [1, 1, 1, 1]
        np.testing.assert_equal(played(env, 1), before)


def test_switching_tasks_leaks_no_memory():
    """A scene and its OpenGL context take hundreds of megabytes."""
    with opened(suite=("spatial",), idle_steps=0, image_size=32) as env:
        held = []
        for episode in range(8):
            env.reset({0: 2 * episode + 1})
            held.append(psutil.Process().memory_info().rss)
    assert held[-1] - held[2] < 200e6


def test_every_task_has_its_scene_and_fifty_different_start_states():
    tasks = read_tasks([(suite, number, 1) for suite, (size, _) in SUITES.items() for number in range(size)])
    suites = importlib.import_module("libero.libero.benchmark").task_maps
    assert {f"libero_{name}": size for name, (size, _) in SUITES.items()} == {x: len(y) for x, y in suites.items()}
    assert all(task.scene_file.is_file() and len(np.unique(task.starts, axis=0)) == 50 for task in tasks)


@pytest.mark.parametrize(
    ("starter", "writer", "steps", "group"),
    [
        ("pi05_libero", ["tiny_pi.py", "pi05", "tiny"], 30, 1),
        ("openvla_libero", ["tiny_openvla.py", "libero"], 6, 1),
        ("openvla_oft_libero", ["tiny_openvla.py", "libero"], 48, 2),
    ],
    ids=["pi05", "openvla", "oft"],
)
def test_a_tiny_policy_trains_and_is_evaluated_from_its_starter(tmp_path, starter, writer, steps, group):
    """Random weights never succeed, which leaves every gradient 0, so a reward for height is added."""
    (home := tmp_path / "home").mkdir()
    model, folder = tmp_path / "model", tmp_path / "run"
    subprocess.run([sys.executable, ROOT / "tests/control" / writer[0], model, *writer[1:]], check=True)
    config = ROOT / f"configs/control/{starter}.yaml"
    env = yaml.safe_load(config.read_text())["env"] | {"name": f"{ROOT}/tests/control/libero_shaped.py:RaiseTheArm"}
    overrides = [
        *(f"output_dir={folder}", f"policy.model={model}", "model.device=cpu", "control.num_envs=2"),
        *(f"env={json.dumps(env)}", "control.reward=environment"),
        *(f"env.assets={ASSETS}", "env.workers=2", f"env.max_steps={steps}", "env.tasks=[0,4]"),
        *("loop.iterations=2", f"loop.batch_size={2 // group}", f"loop.group_size={group}", "loop.num_substeps=2"),
        *("eval.max_tasks=2", "eval.gifs=2", "checkpoint.every_steps=1", "loop.weight_decay=0"),
    ]
    command = [sys.executable, "-m", "sapwood", "train", config, *overrides]
    ended = subprocess.run(command, env=os.environ | {"HOME": str(home)}, capture_output=True, text=True)
    print(ended.stdout, ended.stderr)
    assert ended.returncode == 0
    assert "robosuite" not in ended.stderr
    assert not list(home.rglob("*libero*"))
    run = Run(folder)
    assert [(x["updates"], x["grad_norm"] > 0, x["length"]) for x in run.metrics()] == [(2, True, steps)] * 2
    first, second = (load_file(path) for path in sorted(folder.glob("checkpoints/*[12]/policy.safetensors")))
    assert any("value_head" not in name and (first[name] != second[name]).any() for name in first)
    assert [row["episodes"] for row in run.evaluations()] == [2, 2]
    told = sorted(x["instruction"] for x in json.loads(run.task_rewards_path(2).read_text())["instructions"])
    assert ["between the plate" in told[0], "top drawer" in told[1]] == [True, True]
    with Image.open(run.gif_path(2, 1)) as gif:
        assert (gif.size, gif.n_frames) == ((256, 256), 6)
        assert np.array(gif.convert("RGB")).std() > 30
