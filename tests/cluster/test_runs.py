"""Whole runs on a real local Ray: they match runs in one process, and survive their workers."""

import os
import signal
import subprocess
import time

import psutil
import pytest
import torch
import transformers
from crews import assert_all_end, descendants, killing, ray_nodes, workers_named
from servers import SAPWOOD
from toys import toy

import sapwood
from sapwood.commands.check import check
from sapwood.commands.export import export
from sapwood.config.saving import config_to_yaml
from sapwood.engine.model.tensor_files import open_tensors
from sapwood.runs.run_folder import Run
from sapwood.runs.saved_model import SavedModel

slow = pytest.mark.slow


def placed(**components):
    return [f"cluster.component_placement.{name}={placement}" for name, placement in components.items()]


def weights(run):
    checkpoint = SavedModel.find(run.folder).checkpoint
    shards = list(checkpoint.glob("weights-*"))
    return dict(open_tensors(shards or checkpoint.glob("*model.safetensors")))


def column(run, name):
    return [line[name] for line in run.metrics()]


def assert_same_run(run, alone):
    assert column(run, "step") == column(alone, "step")
    assert column(run, "reward") == column(alone, "reward")
    assert column(run, "grad_norm") == pytest.approx(column(alone, "grad_norm"), rel=1e-3)
    assert run.evaluations() == alone.evaluations()
    torch.testing.assert_close(weights(run), weights(alone), atol=1e-4, rtol=0)


@slow
def test_check_plays_a_batch_on_a_cluster():
    config = sapwood.load_config({"env": {"name": "gymnasium", "id": "CartPole-v1"}, "cluster": {"address": "local"}})
    assert check(config, 8).metrics["updates"] == 320


@pytest.fixture
def alone(tmp_path):
    """The same run in this process."""
    return lambda config: sapwood.train(config.model_copy(update={"cluster": None, "output_dir": tmp_path / "alone"}))


@pytest.fixture
def control_of(tmp_path):
    base = {
        "output_dir": str(tmp_path / "run"),
        "env": {"name": "gymnasium", "id": "CartPole-v1"},
        "control": {"horizon": 16},
        "loop": {"iterations": 5, "batch_size": 3, "epochs": 2, "num_substeps": 2},
        "eval": {"max_tasks": 5},
        "checkpoint": {"every_steps": 2},
    }
    return lambda *overrides: sapwood.load_config(base, overrides)


@pytest.fixture
def own_reward(tmp_path):
    (tmp_path / "score.py").write_text("def reward(completion, row):\n    return float(completion == row['answer'])")
    return f"env.reward={tmp_path}/score.py:reward", "scoring.workers=1"


@pytest.fixture(autouse=True)
def no_process_outlives_the_run():
    before = descendants()
    yield
    assert_all_end(set(descendants()) - set(before))


def test_the_readmes_command_trains_on_a_local_ray(config_of, tmp_path):
    (tmp_path / "config.yaml").write_text(config_to_yaml(config_of()))
    command = [*SAPWOOD, "train", tmp_path / "config.yaml", "cluster.address=local", "loop.max_staleness=1"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "runs on the cpu back end" in " ".join(done.stderr.split())
    run = Run(tmp_path / "run")
    assert (column(run, "step"), column(run, "staleness")) == ([1, 2, 3], [0, 1, 1])
    assert any(tensor.any() for name, tensor in weights(run).items() if "lora_B" in name)


@slow
def test_a_text_run_is_the_one_process_run_though_its_reward_worker_dies(config_of, alone, own_reward):
    config = config_of(*own_reward, *placed(actor=0, rollout=0, reward=0), "loop.beta_kl=0.1")
    assert_same_run(sapwood.train(config, on_step=killing({1: "reward_0"})), alone(config))


@slow
def test_a_control_run_is_the_one_process_run_though_its_actor_dies(control_of, alone):
    config = control_of(*placed(actor=0, rollout=0, env=0))
    assert_same_run(sapwood.train(config, on_step=killing({3: "actor_0"})), alone(config))


@slow
@pytest.mark.parametrize("layout", ["cluster.fsdp=false", "cluster.fsdp=true", "cluster.tensor_parallel=2"])
def test_two_of_each_give_the_one_process_run_though_one_of_each_dies(config_of, alone, layout):
    settings = ("loop.iterations=6", "loop.batch_size=3", "checkpoint.every_steps=2", "loop.beta_kl=0.1", layout)
    config = config_of(*settings, *placed(actor="0:0-1", rollout="0:0-1"))
    run = sapwood.train(config, on_step=killing({1: "rollout_1", 3: "actor_1", 5: "actor_0"}))
    assert_same_run(run, alone(config))
    assert max(gap or 0 for gap in column(run, "logprob_gap")) < 1e-4


@slow
def test_env_workers_and_two_actors_give_the_one_process_run_though_they_die(control_of, alone):
    config = control_of(*placed(actor="0:0-1", rollout=0, env="0:0-1"), "loop.num_substeps=48")  # a row each
    assert_same_run(sapwood.train(config, on_step=killing({1: "env_1", 3: "rollout_0"})), alone(config))


@slow
@pytest.mark.parametrize("staleness", [0, 1])
def test_episodes_go_on_across_steps_in_several_rollout_workers(control_of, staleness):
    settings = ("control.horizon=4", "loop.iterations=20", f"loop.max_staleness={staleness}")
    run = sapwood.train(control_of(*settings, *placed(actor=0, rollout="0:0-1")))
    assert column(run, "env_steps") == [12] * 20
    assert min(filter(None, column(run, "reward"))) >= 8  # no pole falls sooner
    assert [row["episodes"] for row in run.evaluations()] == [5] * 3


@slow
def test_grpo_learns_with_env_workers(control_of):
    settings = ("control.horizon=null", "loop={advantage: grpo, iterations: 8, batch_size: 8, learning_rate: 0.003}")
    config = control_of(*settings, "loop.epochs=4", *placed(env="0:0-1")).model_dump(mode="json")
    run = sapwood.train(config | {"env": toy("Match", sees="discrete")})
    assert run.evaluations()[-1]["success"] == 1


@slow
def test_an_async_run_logs_its_staleness_and_survives_deaths(config_of):
    config = config_of("cluster={}", "loop={iterations: 8, max_staleness: 2}", "checkpoint.every_steps=4")
    run = sapwood.train(config, on_step=killing({2: "rollout_0", 5: "actor_0"}))
    assert (column(run, "step"), column(run, "staleness")) == (list(range(1, 9)), [0, 1, 2, 2] * 2)
    assert column(run, "logprob_gap")[0] < 1e-4 and column(run, "logprob_gap")[1] is None


@slow
def test_a_megatron_run_is_the_one_process_run_and_exports_from_its_shards(config_of, alone, tmp_path):
    settings = ("model.lora_rank=0", "loop={learning_rate: 1e-4, beta_kl: 0.1, advantage: gae}", *placed(actor="0:0-1"))
    config = config_of(*settings, "cluster={backend: megatron, pipeline_parallel: 2}")
    assert_same_run(run := sapwood.train(config), alone(config))
    export(SavedModel.find(run.folder), tmp_path / "out", merge=False)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(dict(exported.named_parameters()), weights(run), atol=0, rtol=0)


KILLER = """
import os, signal, sys, time
from pathlib import Path


def hook(event, arguments):
    '''Each actor sets a file's permissions once it has written it.'''
    marker = Path(__file__).with_name("killed")
    if event == "os.chmod" and str(arguments[0]).endswith("exp_avg-00001.safetensors") and not marker.exists():
        if any(Path(arguments[0]).parent.parent.glob("step_000002")):
            marker.touch()
            os.kill({victim}, signal.SIGKILL)
            time.sleep(600)


sys.addaudithook(hook)
"""


@slow
@pytest.mark.parametrize("victim", ["actor", "command"])
def test_a_kill_during_a_sharded_save_loses_only_that_checkpoint(config_of, alone, tmp_path, victim):
    settings = ("model.lora_rank=0", "loop={learning_rate: 1e-4, iterations: 5}", "checkpoint.every_steps=2")
    config = config_of(*settings, "cluster.fsdp=true", *placed(actor="0:0-1"))
    (tmp_path / "config.yaml").write_text(config_to_yaml(config))
    (tmp_path / "site").mkdir()
    pid = "os.getpid()" if victim == "actor" else 'int(marker.with_name("pid").read_text())'
    (tmp_path / "site/sitecustomize.py").write_text(KILLER.format(victim=pid))
    variables = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    with subprocess.Popen([*SAPWOOD, "train", tmp_path / "config.yaml"], env=variables) as command:
        (tmp_path / "site/pid").write_text(str(command.pid))
    run = Run(tmp_path / "run")
    assert (tmp_path / "site/killed").exists() and command.returncode == (0 if victim == "actor" else -signal.SIGKILL)
    if victim == "command":
        assert run.checkpoint_steps() == [2] and any(run.checkpoints_folder.glob(".partial*/weights-00001.*"))
        taken = []
        sapwood.resume(run.folder, on_step=taken.append)
        assert [line["step"] for line in taken] == [3, 4, 5]
    assert_same_run(run, alone(config))
    assert not any(run.checkpoints_folder.glob(".partial*"))


@slow
def test_a_sharded_run_resumes_at_another_worker_count_and_exports(config_of, alone, tmp_path):
    config = config_of("model.lora_rank=0", "loop.learning_rate=1e-4", "cluster.fsdp=true", *placed(actor="0:0-2"))
    sapwood.train(sapwood.load_config(config.model_dump(mode="json"), ["loop.iterations=1", "eval.every_steps=0"]))
    sapwood.resume(
        tmp_path / "run", ["loop.iterations=2", "cluster={fsdp: false, tensor_parallel: 2}", *placed(actor="0:0-1")]
    )
    run, expected = sapwood.resume(tmp_path / "run", ["loop.iterations=3", "cluster=null"]), alone(config)
    assert column(run, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=1e-3)
    export(SavedModel.find(run.folder), tmp_path / "out", merge=True)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(dict(exported.named_parameters()), weights(run))


@slow
def test_restarts_are_bounded_and_the_run_is_saved(config_of, tmp_path):
    with pytest.raises(sapwood.SapwoodError, match=r"rollout worker 0 has died, and .* 1 restarts"):
        sapwood.train(config_of("cluster.max_restarts=1"), on_step=killing({1: "rollout_0", 2: "rollout_0"}))
    assert SavedModel.find(tmp_path / "run").checkpoint.name == "step_000002"
    assert len(sapwood.OfflineEvaluator(tmp_path / "run").evaluate()) == 2


@slow
def test_a_worker_that_hangs_is_replaced(control_of, alone, caplog):
    config = control_of(*placed(actor=0, rollout=0, env=0), "cluster.timeout_seconds=40")
    hung = []

    def on_step(metrics):
        if metrics["step"] == 1:
            hung.extend(workers_named("env_0"))
            hung[0].suspend()

    assert_same_run(sapwood.train(config, on_step=on_step), alone(config))
    assert ("env worker 0 has not answered in 20 s" in caplog.text, "rollout worker" in caplog.text) == (True, False)


@slow
def test_a_run_spans_nodes_and_outlives_one(config_of, alone):
    with ray_nodes(2) as (address, nodes):
        on_sim = ("cluster.node_groups.sim.role=sim", *placed(actor=0, rollout="{node_group: sim, placement: 0}"))
        config, hosts = config_of(f"cluster.address={address}", *on_sim), []

        def on_step(metrics):
            hosts.append(next(node for node in nodes if node.is_running() and workers_named("rollout_0", node)))
            if metrics["step"] == 1:
                hosts[0].kill()

        run = sapwood.train(config, on_step=on_step)
        assert hosts[0] != hosts[-1]
        assert_all_end(workers_named("rollout_0") + workers_named("actor_0"))
    assert_same_run(run, alone(config))


def command(config, tmp_path):
    (tmp_path / "config.yaml").write_text(config_to_yaml(config))
    return [*SAPWOOD, "train", tmp_path / "config.yaml"]


@slow
def test_an_impossible_placement_exits_with_2(config_of, tmp_path):
    done = subprocess.run(
        command(config_of(*placed(actor="0-999")), tmp_path), capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stderr.startswith("error: can't place actor")) == (2, True)
    assert not (tmp_path / "run").exists()


@slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signalled_run_leaves_no_process(config_of, own_reward, tmp_path, number):
    config = config_of(
        *own_reward, *placed(reward=0), "loop={iterations: 9999, max_staleness: 1}", "checkpoint.every_steps=0"
    )
    with subprocess.Popen(command(config, tmp_path)) as process:
        deadline = time.monotonic() + 120
        while not (tmp_path / "run/metrics.jsonl").exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        started = descendants(psutil.Process(process.pid))
        process.send_signal(number)
    assert_all_end(started)
    assert bool(list(tmp_path.glob("run/checkpoints/step_*"))) == (number == signal.SIGTERM)


@slow
def test_rollout_workers_leave_out_the_tasks_that_a_warm_start_trained_on(config_of, tmp_path):
    source = sapwood.train(config_of("loop.batch_size=6", "loop.iterations=1"))
    warm = f"model.init_from={source.folder}", "env.holdout=0.5", "loop.iterations=1"
    run = sapwood.train(config_of(*warm, "cluster.address=local", f"output_dir={tmp_path}/warm"))
    assert [row["episodes"] for row in run.evaluations()] == [2, 2]  # of 4, since the source held out only 2


@slow
def test_reward_workers_score_whole_groups(config_of, alone, tmp_path):
    source = "def rarity(completions, trainer_state, **kwargs):\n"
    source += "    return [trainer_state.global_step + 1 / completions.count(text) for text in completions]"
    (tmp_path / "own.py").write_text(source)
    config = config_of(f"env.reward=[exact_match, '{tmp_path}/own.py:rarity']", *placed(actor=0, rollout=0, reward=0))
    assert_same_run(sapwood.train(config), alone(config))
