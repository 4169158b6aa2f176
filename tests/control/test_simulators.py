"""The real simulators, briefly. ManiSkill's tests run where it is installed and has a Vulkan device."""

import os
import subprocess

import pytest
import torch
from servers import SAPWOOD
from toys import HERE

import sapwood
from sapwood.control.envs.maniskill import NO_VULKAN, BatchedManiSkill

CONFIGS = HERE.parents[1] / "configs/control"


def test_every_config_loads(monkeypatch):
    monkeypatch.setattr("sapwood.config.choice.require_extra", lambda *_: None)
    assert [sapwood.load_config(path).env.traits.is_control for path in CONFIGS.iterdir()] == [True] * 15


def test_meta_worlds_goal_follows_the_seed_and_its_expert_reaches_it():
    env = sapwood.get_env_cls("metaworld")(task="reach-v3")
    env.open(3, renders=False)
    state = env.reset({0: 7, 1: 7, 2: 8})["state"]
    assert torch.equal(state[0], state[1])
    assert not torch.equal(state[0, -3:], state[2, -3:])
    for _ in range(80):
        steps = env.step(env.expert_actions()[:, None], [1] * 3)
    assert steps.success_now.tolist() == [1] * 3
    env.close()


def test_a_policy_is_cloned_from_meta_worlds_expert(config_of):
    control = {"expert_episodes": 3, "reward": "success", "max_episode_steps": 60}
    env = {"name": "metaworld", "task": "reach-v3"}
    run = sapwood.train(config_of("loop.epochs=20", "eval.every_steps=0", env=env, control=control))
    assert run.metrics()[1]["loss"] < run.metrics()[0]["loss"]


def test_a_cnn_trains_on_rendered_frames(config_of, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    env = {"name": "gymnasium", "id": "CartPole-v1", "pixels": 24}
    run = sapwood.train(config_of("control.horizon=8", "eval.max_tasks=1", env=env, policy="cnn"))
    assert [line["updates"] for line in run.metrics()] == [4, 4]


@pytest.fixture
def push_cube(tmp_path):
    pytest.importorskip("mani_skill")
    overrides = ["loop.iterations=2", "loop.batch_size=2", "control.horizon=50", "eval.max_tasks=2", "output_dir=run"]
    command = [*SAPWOOD, "train", CONFIGS / "push_cube.yaml", *overrides]
    return lambda **env: subprocess.run(command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True)


def test_maniskill_trains(push_cube):
    done = push_cube()
    if NO_VULKAN[:30] in done.stderr:
        pytest.skip("no Vulkan device")
    assert (done.returncode, "success_at_end" in done.stdout) == (0, True), done.stderr

    env = BatchedManiSkill("PushCube-v1", {"obs_mode": "state", "sim_backend": "physx_cpu"})
    env.open(1, renders=False)
    first = env.reset({0: 3})["state"].clone()
    steps = env.step(torch.zeros(1, 60, env.spaces.action_size), [60])
    assert (steps.steps.item(), steps.truncated.item(), steps.terminated.item()) == (50, True, False)
    assert torch.equal(env.reset({0: 3})["state"], first)
    env.close()


def test_without_vulkan_the_error_says_how_to_get_it(push_cube, tmp_path):
    done = push_cube(VK_ICD_FILENAMES=str(tmp_path / "none.json"), VK_DRIVER_FILES=str(tmp_path / "none.json"))
    assert (done.returncode, "mesa-lavapipe" in done.stderr, "Traceback" in done.stderr) == (2, True, False)
