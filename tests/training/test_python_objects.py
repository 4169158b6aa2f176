"""Functions and environments given as objects: they train, are asked for on resuming, and are noticed when edited."""

import re
import shutil
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

import sapwood
from sapwood import InputError, load_config
from sapwood.cli.main import app as cli
from sapwood.commands.launch import resumed_config
from sapwood.config.choice import EnvChoice
from sapwood.config.permissions import Permissions, restricted_to
from sapwood.config.saving import config_to_yaml
from sapwood.core.registry import import_reference
from sapwood.runs.account import Account
from sapwood.runs.conditions import Conditions
from sapwood.service.submission import Submission, accept
from sapwood.system.object_digest import object_digest

ROWS = [{"prompt": f"Question {i}?", "answer": "no"} for i in range(8)]


@pytest.fixture
def settings(folder_of, tmp_path):
    def settings(env, folder="run", iterations=1, **others):
        return {
            "output_dir": tmp_path / folder,
            "model": {"name": folder_of("llama"), "lora_rank": 4, "device": "cpu"},
            "env": env,
            "loop": {"iterations": iterations, "batch_size": 2, "group_size": 6, "learning_rate": 1e-3},
            "sampling": {"max_new_tokens": 6},
        } | others

    return settings


def weights(run):
    return (run.checkpoint_path(len(run.metrics())) / "adapter_model.safetensors").read_bytes()


def scaled(completion, row, factor, api_key=None):
    return factor * len(completion)


def at_most(completion, row, *, limit=5, lock=threading.Lock):
    return len(completion) <= limit


@dataclass
class Constant:
    value: float

    def __call__(self, completion, row):
        return self.value


class Counting(sapwood.Env):
    def __init__(self, wanted: str = "no"):
        self.wanted, self.episodes = wanted, 0

    def tasks(self):
        return [sapwood.Task(row["prompt"]) for row in ROWS]

    async def episode(self, task, policy, rng):
        self.episodes += 1
        return float((await policy.chat(task.messages, choices=["yes", "no"])).text == self.wanted)


def test_a_data_frame_and_a_lambda_resume_exactly_from_a_copy_of_the_folder(settings, tmp_path):
    def env():
        reward = lambda completion, row: completion == row["answer"]  # noqa: E731
        return {"rows": pd.DataFrame(ROWS), "choices": ["yes", "no"], "reward": reward}

    whole = sapwood.train(settings(env(), "whole", iterations=2))
    copy = shutil.copytree(sapwood.train(settings(env(), "first")).folder, tmp_path / "copy")
    assert '# sapwood.resume(FOLDER, {"env.reward": lambda ...})' in (copy / "config.yaml").read_text()
    for command in ("resume", "eval"):
        refusal = str(CliRunner().invoke(cli, [command, str(copy)]).exception)
        assert f"""sapwood.resume('{copy}', {{"env.reward": lambda ...}})""" in refusal

    resumed = sapwood.resume(copy, {"env.reward": env()["reward"], "loop.iterations": 2})
    assert weights(resumed) == weights(whole)
    assert (resumed.evaluations()[-1], Account.of(resumed).breaks) == (whole.evaluations()[-1], [])

    shutil.rmtree(tmp_path / "first")
    moved = copy.rename(tmp_path / "moved")
    for command in (["export", moved, tmp_path / "out"], ["report", moved]):
        assert CliRunner().invoke(cli, list(map(str, command))).exit_code == 0
    scores = sapwood.OfflineEvaluator(moved, {"env.reward": env()["reward"]}).evaluate()
    assert scores[-1]["reward_mean"] == whole.evaluations()[-1]["reward_mean"]


@pytest.mark.slow
def test_rows_alone_resume_from_the_command_line_and_other_rows_are_noticed(settings):
    run = sapwood.train(settings({"rows": ROWS, "choices": ["yes", "no"]}))
    assert CliRunner().invoke(cli, ["resume", str(run.folder), "loop.iterations=2"]).exit_code == 0
    with pytest.raises(InputError, match=r"the tasks from env\.rows have changed"):
        sapwood.resume(run.folder, {"env.rows": ROWS[1:]})
    sapwood.resume(run.folder, [{"env.rows": ROWS[1:]}, "loop.iterations=3"], allow_changed_tasks=True)
    assert len(Path(run.saved_config()["env"]["path"]).read_text().splitlines()) == 7
    assert [change.text for change in Account.of(run).breaks] == ["After step 2, the tasks changed"]


def test_a_run_that_fails_to_start_leaves_no_rows_behind(settings, tmp_path):
    lock = threading.Lock()
    with pytest.raises(InputError, match="can't be sent to a worker process"):
        sapwood.train(settings({"rows": ROWS, "reward": lambda completion, row: lock.locked()}))
    assert not (tmp_path / "run").exists()


def test_each_kind_of_callable_is_a_part_with_its_own_metric(settings):
    parts = [
        *(lambda completion, row, n=n: n for n in (1, 2)),
        {"name": partial(scaled, factor=0, api_key="hunter2-hunter2"), "weight": 2},
        {"name": Constant(3), "weight": 10},
        {"name": at_most, "limit": 1},
        "exact_match",
    ]
    env = {"rows": ROWS, "choices": ["yes", "maybe", "no"], "reward": parts}
    run = sapwood.train(settings(env, eval={"every_steps": 0}, scoring={"workers": 1}))
    (line,) = run.metrics()
    wanted = {"lambda_1": 1, "lambda_2": 2, "scaled": 0, "Constant": 3, "at_most": 0}
    assert {name: line[f"reward_{name}"] for name in wanted} == wanted
    assert line["reward"] == pytest.approx(33 + line["reward_exact_match"])
    assert "hunter2" not in run.config_path.read_text()

    keys = [f"env.reward.parts.{place}" for place in range(5)]
    each = dict(zip(keys, [part["name"] if isinstance(part, dict) else part for part in parts], strict=False))
    with pytest.raises(InputError, match=re.escape(f"keep: {keys[4]}. Pass")):
        sapwood.resume(run.folder, {key: each[key] for key in keys[:4]})
    for again in (each, {"env.reward": parts}, {"env": env}):
        config = resumed_config(run.folder, again)
        assert config_to_yaml(config).count("limit: 1") == 1
        assert not Conditions.of(config, run.identity().tasks).differences(run.provenance().latest.conditions)


def test_an_env_instance_trains_and_its_own_counting_is_no_edit(settings):
    run = sapwood.train(settings(env := Counting(), eval={"every_steps": 0}))
    assert env.episodes == 12
    with pytest.raises(InputError, match=re.escape('{"env": Counting}')):
        sapwood.resume(run.folder)
    for iterations, again in enumerate([env, Counting(), Counting("yes")], start=2):
        sapwood.resume(run.folder, {"env": again, "loop.iterations": iterations})
    assert [change.text for change in Account.of(run).breaks] == ["After step 3, the code of env changed"]


def test_an_env_class_takes_options_and_a_subclass_takes_rows():
    class Shouted(sapwood.get_env_cls("dataset")):
        def tasks(self):
            return [sapwood.Task(task.prompt.upper()) for task in super().tasks()]

    def made(env, *overrides):
        return sapwood.EnvGroupBuilder.from_config(load_config({"env": env}, overrides))

    assert made(Counting, "env.wanted=yes").env.wanted == "yes"
    assert made({"name": Shouted, "rows": ROWS}).tasks[0].prompt == "QUESTION 0?"
    assert load_config({"env": {"name": sapwood.get_env_cls("dataset"), "rows": ROWS}}).env.name == "dataset"
    with pytest.raises(InputError, match=r"unknown key env.wanted"):
        made(Counting(), "env.wanted=yes")
    with pytest.raises(InputError, match=r"subclass of sapwood.Env, and DataFrame is not"):
        made(pd.DataFrame(ROWS))


def test_an_agents_function_and_an_advantage_may_be_objects_and_a_prompt_may_not():
    def agent(prompt, base_url):
        return prompt

    env, loop = {"name": "agent", "rows": ROWS, "function": agent}, {"advantage": lambda groups: 7}
    config = load_config({"env": env, "loop": loop})
    assert (import_reference(config.env.options["function"]), config.loop.advantage.bind()([])) == (agent, 7)
    assert '{"env.function": agent, "loop.advantage": lambda ...}' in config_to_yaml(config)
    with pytest.raises(InputError, match=r"env.system should be a valid string"):
        load_config({"env": {"rows": ROWS, "system": agent}})
    with pytest.raises(InputError, match="policy can't be a Python object"):
        load_config({"env": {"name": "gymnasium", "id": "CartPole-v1"}, "policy": agent})


def test_configs_with_different_lambdas_keep_their_own():
    configs = [load_config({"env": {"name": "arithmetic", "reward": lambda c, row, n=n: n}}) for n in range(3)]
    assert [config.env.options["reward"].bind()("", {}) for config in configs] == [0, 1, 2]


CELL = """
import re
LIMIT, API_KEY = 5, "first-key"
def words(text):
    return re.findall("[a-z]+", text)
def make(bonus):
    return lambda completion, row: bonus if API_KEY and len(words(completion)) < LIMIT else 0
reward = make(1)
iterations = 10
"""


@pytest.mark.parametrize(
    ("old", "new", "is_edit"),
    [
        ("< LIMIT", "> LIMIT", True),
        ("= 5,", "= 6,", True),
        ("[a-z]", "[A-Z]", True),
        ("make(1)", "make(2)", True),
        ("= 10", "= 20", False),
        ("first-key", "second-key", False),
        ('("[a-z]+", text)', "(\n  '[a-z]+',  # letters\n text)", False),
        ("import re\n", "exec('import re', globals())\n", False),
    ],
)
def test_an_edit_to_what_a_reward_uses_is_noticed_and_no_other(old, new, is_edit):
    def conditions(cell):
        exec(cell, names := {"__name__": "__main__"})
        return Conditions.of(load_config({"env": {"name": "arithmetic", "reward": names["reward"]}}), "")

    assert old in CELL
    assert conditions(CELL).differences(conditions(CELL.replace(old, new))) == ["the code of env.reward"] * is_edit


def test_a_job_is_refused_objects_and_cant_name_those_of_the_services_process(tmp_path):
    for env, message in [
        ({"name": "arithmetic", "reward": Constant(1)}, "a job can't be given a Python object (env.reward)"),
        (Counting(), "a job can't be given a Python object (env)"),
        ({"rows": pd.DataFrame(ROWS)}, "name that in env.path"),
    ]:
        with pytest.raises(InputError, match=re.escape(message)):
            sapwood.RLJob.from_config({"env": env}, "http://127.0.0.1:9", "key")
    live = load_config({"env": {"name": "arithmetic", "reward": Constant(1)}}).env.options["reward"].name
    for env in ({"name": "arithmetic", "reward": live}, "<python Counting>", {"name": "dataset", "rows": ROWS}):
        with pytest.raises(InputError, match="Python"):
            accept(Submission(config={"env": env}), tmp_path, Permissions(["model"]), 1)


def test_an_environment_that_cant_reach_a_cluster_is_refused(settings):
    env = Counting()
    env.lock = threading.Lock()
    with pytest.raises(InputError, match="env can't be sent to the cluster's workers"):
        sapwood.train(settings(env, cluster={"address": "local"}))


@pytest.mark.slow
def test_rows_and_a_lambda_train_on_a_cluster_as_in_one_process(settings):
    env = {"rows": pd.DataFrame(ROWS), "choices": ["yes", "no"], "reward": lambda completion, row: len(completion)}
    alone, spread = sapwood.train(settings(env, "alone")), sapwood.train(settings(env, cluster={"address": "local"}))
    assert spread.metrics()[0]["reward"] == alone.metrics()[0]["reward"]
    assert spread.evaluations() == alone.evaluations()


@pytest.mark.slow
def test_an_env_instance_trains_on_a_cluster(settings):
    run = sapwood.train(settings(env := Counting(), cluster={"address": "local"}))
    assert (run.metrics()[0]["episodes"], env.episodes) == (12, 0)


class Grid(Counting):
    def __init__(self, rows: int = 2, columns: int = 2, function: str | Callable = "sin", title: str = ""):
        pass


def test_an_environment_keeps_its_own_rows_and_function_options():
    env = {"name": Grid, "rows": 3, "columns": "${env.rows}", "function": abs}
    assert load_config({"env": env}).env.options == {"rows": 3, "columns": 3, "function": abs, "title": ""}
    with pytest.raises(InputError, match=r"there is no key env\.colums"):
        load_config({"env": {"rows": pd.DataFrame(ROWS), "system": "${env.colums}"}})


def test_naming_an_object_of_the_services_process_needs_leave_to_run_code():
    live = load_config({"env": Counting()}).env.name
    with restricted_to(Permissions([])), pytest.raises(InputError, match="--allow-code"):
        EnvChoice.parse(live)


def test_a_reward_may_use_an_object_that_looks_up_any_attribute():
    class Settings:
        def __getattr__(self, name):
            return {"limit": 5}[name]

    settings = Settings()
    assert object_digest(lambda: settings.limit) != object_digest(lambda: settings.limit + 1)
