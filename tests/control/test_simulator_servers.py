"""The scripts that serve Isaac Lab and BEHAVIOR, against stand-ins for those simulators' APIs."""

import json
import os
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import torch

import sapwood
from sapwood.control.envs.remote import RemoteEnv
from sapwood.control.envs.spaces import decode_instructions

pytestmark = pytest.mark.slow

ROOT, STAND_INS = Path(__file__).parents[2], Path(__file__).parent / "stand_ins"
ISAAC_LAB, BEHAVIOR = ("serve_isaac_lab.py", "--task", "Isaac-Slide"), ("serve_behavior.py",)


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    monkeypatch.setenv("SAPWOOD_ROBOT_KEY", "a-key-for-the-simulator")
    monkeypatch.setenv("PYTHONPATH", str(STAND_INS))


def command(script, *options):
    return [sys.executable, ROOT / "examples/simulators" / script, "--port", "0", *options]


@contextmanager
def served(*arguments):
    with subprocess.Popen(command(*arguments), stdout=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stdout if line.startswith("Serving")).split()[-1]
            assert address.startswith("127.0.0.1:")
            yield address
        finally:
            server.terminate()
        assert "closed the app" in server.stdout.read()


def connected(address):
    env = RemoteEnv(address=(address,))
    env.open(1, renders=False)
    return closing(env)


def move(env, *distances):
    return env.step(torch.tensor(distances)[None, :, None], [len(distances)])


def test_isaac_lab_gives_seeded_starts_final_observations_and_success(config_of):
    options = "--observe", "steps,place,front=table_cam,wrist_cam", "--instruction", "glissé", "--low=-9", "--high=9"
    with served(*ISAAC_LAB, *options) as address:
        with connected(address) as env:
            start, seen = torch.rand((), generator=torch.Generator().manual_seed(6)).item(), env.reset({0: 6})
            assert seen["state"].tolist() == [[0, start]] and decode_instructions(seen["instruction"]) == ["glissé"]
            late = move(env, 1.0, 1.0, 1.0, 1.0)
            assert (late.steps, late.rewards, late.truncated, late.terminated, late.success) == (3, 3, 1, 0, 0)
            assert late.observations["state"][0].tolist() == pytest.approx([3, start + 3])
            shade = int(10 * (start + 3))
            assert late.observations["images.front"].unique().tolist() == [shade] == [env.render(0, 8).max()]
            assert late.observations["images.wrist_cam"].unique().tolist() == [255 - shade]
            env.reset({0: 6})
            won = move(env, 99.0)
            assert (won.rewards, won.terminated, won.success) == (9, 1, 1)
        settings = "policy.name=cnn", "loop.batch_size=1", "control.horizon=4", "eval.gifs=1"
        run = sapwood.train(config_of(*settings, env={"name": "remote", "address": address}))
    assert [line["env_steps"] for line in run.metrics()] == [4, 4] and "success" in run.evaluations()[-1]


@pytest.mark.parametrize("is_batched", ["", "1"])
def test_behavior_gives_its_cameras_and_holds_out_every_other_start(is_batched, tmp_path, monkeypatch):
    monkeypatch.setenv("STAND_IN_BATCHED", is_batched)
    for number in range(4):
        poses = {"R1Pro": [{"position": [-number, 0, 0], "orientation": [0, 0, 0, 1]}]}
        states = {"radio.n.01_1": {"root_link": {"pos": [1 + number, 0, 0]}}, "robot_poses": poses}
        (tmp_path / f"house_{number}_template-tro_state.json").write_text(json.dumps(states))
    options = "--activity", "turning_on_radio", "--starts", tmp_path, "--max_steps", "2"
    with served(*BEHAVIOR, *options) as address, connected(address) as env:
        assert set(env.spaces.cameras) == {"images.zed_link", "images.left_realsense_link"}
        starts = [env.reset({0: seed})["state"][0, :2].tolist() for seed in (1, 3, 5, 2, 4)]
        assert starts == [[-1, 2], [-3, 4], [-1, 2], [-2, 3], [0, 1]]
        seen = env.reset({0: 4})
        assert seen["images.zed_link"].shape == (1, 224, 224, 3)
        assert seen["images.zed_link"][0, 0, 0].tolist() == [1, 2, 3]
        assert decode_instructions(seen["instruction"]) == ["turning on radio"]
        late = move(env, 0.25, 0.25, 0.25)
        assert (late.steps, late.rewards, late.truncated, late.success) == (2, 1, 1, 0)
        assert torch.equal(env.reset({0: 4})["state"], seen["state"])
        won = move(env, 2.0)
        assert (won.terminated, won.success) == (1, 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((*ISAAC_LAB, "env.normalize=True"), "table_cam is torch.float32 [20, 24, 3], and a camera must be a uint8"),
        ((*ISAAC_LAB, "--success_term", "won"), "terminations are ['time_out', 'success']"),
        ((*BEHAVIOR, "--config", STAND_INS / "omnigibson/configs/r1pro_behavior.yaml"), "like a depth map"),
        ((*BEHAVIOR, "--observe", "head"), "--observe names 'head', and the simulator observes ['zed_link'"),
    ],
)
def test_what_cannot_be_served_is_refused_and_the_app_is_closed(arguments, cause):
    done = subprocess.run(command(*arguments), capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and cause in done.stderr and "closed the app" in done.stdout


def test_the_robots_side_runs_on_python_3_10():
    if not (python := os.environ.get("SAPWOOD_TEST_OLD_PYTHON")):
        pytest.skip("set SAPWOOD_TEST_OLD_PYTHON to a Python 3.10 that has gymnasium")
    script = "import gymnasium, sapwood; sapwood.serve_env(gymnasium.make('Pendulum-v1'), port=0, watchdog_seconds=60)"
    variables = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    with subprocess.Popen([python, "-c", script], env=variables, stdout=subprocess.PIPE, text=True) as server:
        try:
            with connected(server.stdout.readline().split()[-1]) as env:
                assert env.reset({0: 0})["state"].shape == (1, 3) and move(env, 0.0, 1.0).steps == 2
        finally:
            server.terminate()
