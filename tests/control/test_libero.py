"""The `libero` environment on a stand-in for its package. test_libero_simulator.py runs the real one."""

import asyncio
import json
import os
import runpy
import sys
from collections import Counter
from itertools import count, pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import sapwood
from sapwood.cli.main import app
from sapwood.cli.run_summary import print_account
from sapwood.commands.launch import setup_of
from sapwood.control.devices import Devices
from sapwood.control.envs.spaces import decode_instructions
from sapwood.control.envs.task_suite import TaskSuite
from sapwood.control.policies.base_policy import Prediction
from sapwood.control.rollout.rollout_runner import RolloutRunner
from sapwood.control.rollout.start_queue import StartQueue
from sapwood.core.errors import InputError
from sapwood.core.records import Episode, Score
from sapwood.runs.instructions import instruction_tables, results_by_instruction
from sapwood.runs.outcomes import outcomes_of
from sapwood.runs.run_folder import Run

write_stand_in = runpy.run_path(str(Path(__file__).with_name("libero_stand_in.py")))["write"]


def libero_modules():
    return [name for name in sys.modules if name.startswith(("libero", "robosuite"))]


@pytest.fixture
def package(tmp_path, monkeypatch):
    write_stand_in(folder := tmp_path / "package")
    for name in libero_modules():
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])))
    monkeypatch.setenv("MUJOCO_GL", "osmesa")
    monkeypatch.delenv("LIBERO_CONFIG_PATH", raising=False)
    yield folder
    for name in libero_modules():
        del sys.modules[name]


@pytest.fixture
def libero(package, config_of):
    def config(*overrides, **options):
        env = {"name": "libero", "suite": "spatial", "image_size": 36, "assets": str(package / "assets")} | options
        return config_of(*overrides, env=env, policy="mlp" if env.get("cameras") == [] else "cnn")

    return config


def opened(config, rows=1):
    env = config.env.bind()()
    env.open(rows, renders=False)
    return env


def calls():
    return sys.modules["libero_stand_in"].CALLS


def test_an_episode_follows_the_published_conventions_and_is_drawn_once_for_each_decision(libero):
    env = opened(libero())
    first = env.reset({0: TaskSuite(10, 50).held_out_seed(42)})
    assert first["state"][0].tolist() == pytest.approx([0, 2, 4, 4.0, 0, 0, 7, 8])
    assert decode_instructions(first["instruction"]) == ["spatial <b>2</b>"]
    later = env.step(torch.ones(1, 5, 7), [5]).observations
    assert [seen["images.image"][0, -1, -1].tolist() for seen in (first, later)] == [[10, 1, 0], [15, 1, 0]]
    assert later["images.wrist_image"][0, -1, -1].tolist() == [15, 0, 1]
    assert calls() == ["build", *["idle"] * 10, "render", "render", *["step"] * 5, "render", "render"]
    assert "LIBERO_CONFIG_PATH" not in os.environ


def test_success_ends_an_episode_and_each_suite_has_its_own_step_limit(libero):
    env = opened(libero(suite=["libero_spatial", 10], tasks=[0, 3], cameras=[]), rows=4)
    told = decode_instructions(env.reset({row: 2 * row + 1 for row in range(4)})["instruction"])
    assert told == ["spatial <b>0</b>", "spatial <b>3</b>", "10 <b>0</b>", "10 <b>3</b>"]
    steps = env.step(torch.ones(4, 600, 7), [600] * 4)
    assert steps.steps.tolist() == [3, 220, 3, 520]
    assert steps.rewards.tolist() == steps.success.tolist() == steps.terminated.tolist() == [1, 0, 1, 0]
    assert steps.truncated.tolist() == [0, 1, 0, 1]
    assert "render" not in calls()


@pytest.mark.parametrize("train_starts", ["random", "fixed"])
def test_a_group_shares_a_task_and_a_start_which_is_a_fixed_one_only_if_asked(libero, batches, train_starts):
    loop = "loop.advantage=grpo", "loop.batch_size=6", "loop.group_size=2", "control.num_envs=3"
    before = np.random.get_state()[1].copy()
    (episodes,) = batches(libero(*loop, max_steps=2, cameras=[], train_starts=train_starts))
    starts = [tuple(episode.trajectory.observations["state"][0, 1:3].tolist()) for episode in episodes]
    assert starts[::2] == starts[1::2]
    assert len(set(starts)) == 6
    assert [episode.instruction for episode in episodes] == [f"spatial <b>{task:.0f}</b>" for task, _ in starts]
    assert {start >= 0 for _, start in starts} == {train_starts == "fixed"}
    assert Counter(calls())["build"] == Counter(calls())["close"]
    assert (np.random.get_state()[1] == before).all()


def test_evaluation_runs_each_fixed_start_once_in_order_and_rows_keep_their_scenes(libero, monkeypatch):
    config = libero("eval.max_tasks=9999", "loop.batch_size=10", max_steps=1, cameras=[], idle_steps=0)
    setup = setup_of(config)
    collector, started = asyncio.run(setup.open()), []
    kind = sys.modules["libero_stand_in"].ControlEnv
    plain = kind.set_init_state
    monkeypatch.setattr(kind, "set_init_state", lambda env, x: started.append(tuple(x[1:])) or plain(env, x))
    groups = asyncio.run(collector.evaluate(setup.new_learner().snapshot()))
    assert setup.held_out_tasks == 500
    assert started == [(task, start) for start in range(50) for task in range(10)]
    assert [episode.task for (episode,) in groups] == list(range(500))
    assert Counter(calls())["build"] == 10


def test_rows_with_no_episode_are_left_out_of_a_large_policys_batch(libero):
    config, sizes = libero(max_steps=5, tasks=[0, 1], cameras=[]), []

    def decide(observations):
        sizes.append(len(state := observations["state"]))
        return Prediction(state[:, None, :7] + 1, -state[:, 2:3])

    runner = RolloutRunner(opened(config, rows=4), config.control, Devices.of(config), None)
    runner.skips_idle_rows = True
    episodes = asyncio.run(runner.run(decide, enumerate([5, 11, 13]), training=True))
    assert sizes == [3, 3, 3, 1, 1]
    assert [episode.trajectory.logprobs.tolist() for episode in episodes] == [[-1] * 3, [-2] * 5, [-3] * 3]
    assert episodes[1].trajectory.actions[:, 0, 0].tolist() == [1, 2, 3, 4, 5]


def test_a_row_keeps_to_its_task_without_changing_an_endless_streams_mix():
    suite = TaskSuite(4, 50)
    queue = StartQueue(((n, 2 * n) for n in count()), suite, window=8, seeds={0: 6})
    taken = [queue.take([0])[0] for _ in range(400)]
    tasks = [suite.task_of(start.seed) for start in taken]
    assert tasks[:2] == [3, 3]
    assert sum(task != earlier for earlier, task in pairwise(tasks)) < 130
    assert len({start.number for start in taken}) == 400
    assert max(start.number for start in taken) < 400 + 8


def test_a_run_gives_each_instructions_success_in_the_terminal_and_its_folder(libero, capsys):
    config = libero("eval.max_tasks=6", "eval.gifs=1", "control.horizon=4", tasks=[0, 4, 7], max_steps=4)
    sapwood.train(config)
    run = Run(config.output_dir)
    last = run.evaluations()[-1]
    assert (last["success"], last["worst_task_success"]) == (pytest.approx(1 / 3), 0)
    stored = json.loads(run.task_rewards_path(2).read_text())["instructions"]
    assert [(x["instruction"][11], x["episodes"], x["success"]) for x in stored] == [
        ("4", 2, 0),
        ("7", 2, 0),
        ("0", 2, 1),
    ]
    assert [record["instruction"][11] for record in run.rollouts.read(2, "eval")] == list("047047")
    assert all(record["instruction"] for record in run.rollouts.read(2, "train"))
    print_account(run)
    for output in (capsys.readouterr().out, CliRunner().invoke(app, ["eval", str(run.folder)]).output):
        printed = " ".join(output.split())
        assert "spatial <b>7</b> 2 0.00 → 0.00 spatial <b>0</b> 2 1.00 → 1.00" in printed


def test_only_the_worst_of_many_instructions_are_listed_and_by_reward_if_there_is_no_success():
    def results(count):
        return results_by_instruction(
            outcomes_of([(Episode(n, Score(-n), instruction=f"#{n}"),) for n in range(count)])
        )

    caption, table = instruction_tables(results(90), [], 80)
    assert caption == "The 12 worst of 90 instructions, lowest reward first."
    assert [row[0] for row in table] == ["Instruction", *(f"#{n}" for n in range(89, 77, -1))]
    assert not results(1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"suite": "spatail"}, "env.suite"),
        ({"suite": []}, "env.suite is empty"),
        ({"tasks": []}, "env.tasks is empty"),
        ({"tasks": [1, 1]}, "env.tasks names one twice"),
        ({"tasks": 10}, "the tasks of the suite spatial are 0 to 9"),
        ({"cameras": ["front"]}, "wrist_image"),
        ({"assets": "."}, "has no folder articulated_objects"),
    ],
)
def test_bad_options_are_refused(libero, options, message):
    with pytest.raises(InputError, match=message):
        opened(libero(**options))


def test_a_start_state_file_that_would_run_code_is_refused(libero, package, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save(Payload(), package / "libero/libero/init_files/libero_spatial/0.pruned_init")
    with pytest.raises(InputError, match=r"0\.pruned_init as a plain array"):
        opened(libero())
    assert not (tmp_path / "made").exists()


def test_assets_come_from_the_hubs_cache_and_their_absence_is_explained(libero, package, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(InputError, match=r"can't download LIBERO's assets.*env\.assets"):
        opened(libero(assets=None))
    for name in ("refs", "snapshots"):
        (tmp_path / "datasets--lerobot--libero-assets" / name).mkdir(parents=True)
    (tmp_path / "datasets--lerobot--libero-assets/refs/main").write_text("a" * 40)
    snapshot = (package / "assets").rename(tmp_path / "datasets--lerobot--libero-assets/snapshots" / ("a" * 40))
    opened(libero(assets=None))
    assert sys.modules["libero.libero"]._assets_path_cache == str(snapshot)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have one renderer")
@pytest.mark.parametrize(
    ("has_gpu", "libraries", "chosen"),
    [(True, {"EGL_nvidia", "OSMesa"}, "egl"), (True, {"OSMesa"}, "osmesa"), (False, {"EGL_nvidia"}, None)],
)
def test_the_renderer_is_egl_on_a_gpu_and_otherwise_osmesa(libero, monkeypatch, has_gpu, libraries, chosen):
    exists, config = Path.exists, libero()
    monkeypatch.delenv("MUJOCO_GL")
    monkeypatch.setattr(Path, "exists", lambda path: has_gpu if path.name == "nvidiactl" else exists(path))
    monkeypatch.setattr("ctypes.util.find_library", libraries.__contains__)
    if chosen:
        opened(config)
    else:
        with pytest.raises(InputError, match="install libosmesa6"):
            opened(config)
    assert os.environ.get("MUJOCO_GL") == chosen


@pytest.mark.slow
@pytest.mark.parametrize(
    "spread",
    [
        ["env.workers=2"],
        ["cluster.address=local", "cluster.component_placement={actor: 0, rollout: 0, env: 0}"],
    ],
    ids=["workers", "cluster"],
)
def test_workers_run_the_same_held_out_episodes(libero, spread):
    config = libero("eval.max_tasks=999", "loop.iterations=1", "control.horizon=4", *spread, tasks=[0, 4], max_steps=4)
    sapwood.train(config)
    records = Run(config.output_dir).rollouts.read(1, "eval")
    assert [(x["task"], x["instruction"][11], x["reward"]) for x in records] == [
        (n, "04"[n % 2], 1 - n % 2) for n in range(100)
    ]


@pytest.mark.slow
def test_the_report_lists_every_instruction_as_text(libero):
    from browser import chromium, strict_page
    from playwright.sync_api import expect

    from sapwood.service.dashboard.html_page import write_report

    sapwood.train(config := libero("control.horizon=4", tasks=[0, 4], max_steps=4))
    with chromium() as browser, strict_page(browser) as page:
        page.goto(write_report(config.output_dir).as_uri())
        cells = ["spatial <b>4</b>", "2", "0.00 → 0.00", "spatial <b>0</b>", "2", "1.00 → 1.00"]
        expect(page.locator(".instructions td")).to_have_text(cells)
