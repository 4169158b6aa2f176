"""A robot behind the network protocol: training through it, its limits and its watchdog."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file
from servers import KEY as SERVICE_KEY, SAPWOOD, service, wait_for
from toys import HERE, toy

import sapwood

KEY = "a-key-for-the-robot"


@pytest.fixture
def robot(tmp_path, monkeypatch):
    """Serves a toy in a process that can import neither torch nor pydantic, as in a simulator's own environment."""
    monkeypatch.setenv("SAPWOOD_ROBOT_KEY", KEY)
    source = HERE.read_text().partition("class Corridors")[0].replace("import torch\n", "")
    processes = []

    def start(env, **settings):
        script = f"import sys; sys.modules.update(torch=None, pydantic=None, dotenv=None)\n{source}\n"
        script += f"sapwood.serve_env({env}, port=0, **{settings})"
        (tmp_path / "robot.py").write_text(script)
        with (tmp_path / "robot.log").open("a") as log:
            command = [sys.executable, "robot.py"]
            processes.append(subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=log, text=True))
        start.process = processes[-1]
        return processes[-1].stdout.readline().split()[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@contextmanager
def talking(address, key=KEY):
    with socket.create_connection(("127.0.0.1", int(address.split(":")[1])), 20) as line, line.makefile("rw") as file:

        def ask(**message):
            print(json.dumps(message), file=file, flush=True)
            return json.loads(file.readline())

        yield ask, ask(protocol=1, key=key)


def count_in(path, text):
    return path.read_text().count(text) if path.exists() else 0


def test_a_policy_trains_through_remote_exactly_as_it_does_locally(robot, config_of, tmp_path):
    addresses = [robot("Match('both', 'box')", watchdog_seconds=30) for _ in range(2)]
    settings = (
        "loop.iterations=8",
        "loop.learning_rate=3e-3",
        "loop.epochs=4",
        "control.horizon=32",
        "policy.name=cnn",
    )
    far = sapwood.train(config_of(*settings, env={"name": "remote", "address": addresses}))
    near = config_of(
        *settings, f"output_dir={tmp_path / 'near'}", "control.num_envs=null", env=toy("Match", sees="both", does="box")
    )
    saved = [load_file(run.folder / "checkpoints/step_000008/policy.safetensors") for run in (far, sapwood.train(near))]
    torch.testing.assert_close(*saved, rtol=0, atol=0)
    assert far.evaluations()[-1]["success"] == 1
    assert not any(KEY.encode() in path.read_bytes() for path in far.folder.rglob("*") if path.is_file())


def test_one_robot_plays_a_whole_group_in_turn_and_rests_during_updates(robot, config_of, tmp_path):
    env = {"name": "remote", "address": robot("Corridor(log='moves')", watchdog_seconds=30)}
    run = sapwood.train(config_of("loop.advantage=grpo", "eval.gifs=1", env=env))
    assert [line["episodes"] for line in run.metrics()] == [16, 16]
    with pytest.raises(sapwood.InputError, match="needs 2, and there are 1"):
        sapwood.train(config_of(f"output_dir={tmp_path / 'ppo'}", env=env))

    def at_rest(_):
        assert (tmp_path / "moves").read_text().endswith("stop\n")

    sapwood.train(
        config_of(f"output_dir={tmp_path / 'ppo'}", "loop.batch_size=1", "control.horizon=2", env=env), on_step=at_rest
    )
    assert "Watchdog" not in (tmp_path / "robot.log").read_text()


@pytest.mark.parametrize(("number", "why"), [(signal.SIGKILL, "has gone"), (signal.SIGSTOP, "was quiet")])
def test_the_watchdog_stops_the_robot_when_the_trainer_is_killed_or_frozen(robot, tmp_path, number, why):
    address = robot("Corridor(10**6, log='moves')", control_hz=100, watchdog_seconds=2)
    config = {"env": {"name": "remote", "address": address}, "loop": {"batch_size": 1}, "policy": {"chunk": 4}}
    (tmp_path / "robot.yaml").write_text(json.dumps(config))
    with subprocess.Popen([*SAPWOOD, "train", "robot.yaml"], cwd=tmp_path, stderr=subprocess.DEVNULL) as trainer:
        try:
            wait_for(lambda: count_in(tmp_path / "moves", "step") > 10)
            os.kill(trainer.pid, number)
            wait_for(lambda: count_in(tmp_path / "robot.log", f"Watchdog: stopped, because the trainer {why}"))
        finally:
            trainer.kill()
    assert (tmp_path / "moves").read_text().endswith("stop\n")
    with talking(address) as (ask, _):
        assert "needs a reset" in ask(op="step", actions=[[0]])["error"]


def test_the_robot_keeps_to_its_bounds_and_its_rate(robot, tmp_path):
    with talking(robot("Corridor(9, log='moves')", low=-0.5, high=[9], control_hz=20)) as (ask, hello):
        assert (hello["spaces"]["low"], hello["spaces"]["high"], hello["control_hz"]) == ([-0.5], [2], 20)
        ask(op="reset", seed=0)
        began = time.monotonic()
        assert ask(op="step", actions=[[-7], [7], [1]])["steps"] == 3
        assert time.monotonic() - began >= 2 / 20
        assert "finite numbers" in ask(op="step", actions=[[float("nan")]])["error"]
    assert (tmp_path / "moves").read_text().split("\n") == ["stop", "step -0.5", "step 2.0", "step 1.0", "stop", ""]


def test_a_wrong_key_or_address_is_refused_and_moves_nothing(robot, config_of, tmp_path, monkeypatch):
    address = robot("Corridor(log='moves')")
    for key, message in (("another", "the key is wrong"), ("", "set SAPWOOD_ROBOT_KEY")):
        monkeypatch.setenv("SAPWOOD_ROBOT_KEY", key)
        with pytest.raises(sapwood.InputError, match=message):
            sapwood.train(config_of(env={"name": "remote", "address": address}))
    with pytest.raises(sapwood.InputError, match="written like localhost:8115"):
        config_of(env={"name": "remote", "address": f"http://{address}"})
    assert not (tmp_path / "moves").exists()


def test_a_robot_is_stopped_when_the_trainer_ends_its_episode_and_another_plays_on(robot, config_of, tmp_path):
    early = robot(f"Corridor(400, success_at=1, log={str(tmp_path / 'early')!r})", watchdog_seconds=1)
    late = robot("Corridor(30, success_at=30)", watchdog_seconds=30, control_hz=20)
    settings = "loop={advantage: grpo, batch_size: 1, group_size: 2, iterations: 1}", "control.reward=success"
    sapwood.train(config_of(*settings, "eval.every_steps=0", env={"name": "remote", "address": [early, late]}))
    assert count_in(tmp_path / "early", "stop") == 2 and not count_in(tmp_path / "robot.log", "Watchdog")


def test_a_robot_whose_process_is_terminated_comes_to_rest(robot, tmp_path):
    with talking(robot(f"Corridor(log={str(tmp_path / 'moves')!r})", watchdog_seconds=60)) as (ask, _):
        ask(op="reset", seed=0)
        ask(op="step", actions=[[1]])
        robot.process.terminate()
        robot.process.wait(20)
    assert (tmp_path / "moves").read_text().split("\n") == ["stop", "step 1.0", "stop", ""]


def test_a_submitted_job_drives_a_robot_where_the_service_allows_its_key(robot, folder_of, tmp_path):
    env = {"name": "remote", "address": robot("Corridor()", watchdog_seconds=30)}
    config = {"env": env, "loop": {"iterations": 1, "batch_size": 1}, "control": {"horizon": 4}}
    with service(tmp_path / "jobs", "--model", folder_of("llama"), "--allow-env", "SAPWOOD_ROBOT_KEY") as served:
        job_id = served.client.post("/api/rl/jobs", json={"config": config}).json()["job_id"]
        job = sapwood.RLJob.from_job_id(job_id, served.url, SERVICE_KEY)
        wait_for(lambda: job.get_status()["status"] not in ("queued", "running"))
        assert (job.get_status()["status"], job.get_status()["model_id"]) == ("succeeded", None)
