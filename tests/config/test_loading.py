import re
from pathlib import Path

import pytest
from hypothesis import given, strategies as st
from pydantic import ValidationError

from sapwood import InputError, MathTask, load_config, register_env, register_reward
from sapwood.config.interpolation import escaped
from sapwood.config.saving import config_to_yaml

DATASET = "env: {name: dataset, path: rows.csv}\n"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, name="triage.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        return load_config(tmp_path / name, overrides)

    return load


def test_only_env_is_needed_and_the_result_is_frozen(load):
    config = load("env: arithmetic\nloop:\n")
    assert (config.loop.group_size, config.model.lora_rank, config.loop.loss.name) == (8, 16, "ppo")
    assert re.fullmatch(r"triage-\d{8}-\d{6}", config.output_dir.name)
    assert config.output_dir.parent == Path("runs").resolve()
    with pytest.raises(ValidationError, match="frozen"):
        config.loop.group_size = 2


def test_yaml_values_mean_what_they_look_like(load):
    config = load(
        "env: {name: dataset, path: a.csv, choices: [yes, no, 0, 007, true, +1, 3.10]}\nloop: {learning_rate: 1e-5}"
    )
    assert config.loop.learning_rate == 1e-5
    assert config.env.options["choices"] == ("yes", "no", "0", "007", "true", "+1", "3.10")


def test_toml_and_yaml_share_one_schema(load):
    toml = load('output_dir = "x"\n[env]\nname = "arithmetic"\n[loop]\nbeta_kl = 0.1', name="a.toml")
    assert toml == load("output_dir: x\nenv: arithmetic\nloop: {beta_kl: 0.1}")


def test_files_compose_and_each_path_is_relative_to_where_it_was_written(load, tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/common.yaml").write_text(DATASET + "loop: {batch_size: 4, iterations: 9}")
    (tmp_path / "score.py").write_text("def fit(completion, row, *, table: __import__('pathlib').Path): ...")
    text = """
        extends: base/common.yaml
        output_dir: out/${seed}
        env: {reward: {name: "score.py:fit", table: t.csv}}
        loop: {group_size: "${loop.batch_size}"}
    """
    config = load(text, "seed=3", "loop.batch_size=5")
    assert (config.loop.iterations, config.loop.group_size, config.output_dir) == (9, 5, tmp_path / "out/3")
    assert config.env.options["path"] == str(tmp_path / "base/rows.csv")
    assert config.env.options["reward"].name == f"{tmp_path}/score.py:fit"
    assert config.env.options["reward"].options == {"table": tmp_path / "t.csv"}
    assert load(text, "seed=3", "env.path=mine.csv").env.options["path"] == str(Path("mine.csv").resolve())


def test_a_group_swaps_in_a_whole_section(load, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/big.yaml").write_text("name: owner/big")
    model = load("env: arithmetic\nmodel: {lora_rank: 2}", "model=big").model
    assert (model.name, model.lora_rank) == ("owner/big", 16)


def test_picking_another_entry_leaves_the_old_options_behind(load):
    text = DATASET + "loop: {loss: {name: ppo, clip_low_threshold: 0.5}}"
    assert load(text, "loop.loss=importance_sampling", "env=arithmetic").loop.loss.options == {}
    assert load(text, "loop.loss.clip_high_threshold=2").loop.loss.options == {
        "clip_low_threshold": 0.5,
        "clip_high_threshold": 2,
        "dual_clip": None,
    }
    assert load(DATASET, "loop.loss.clip_high_threshold=2").loop.loss.name == "ppo"


@pytest.mark.parametrize("text", ["{question}", "Q: {a} # {b}", "{a}: {b}", "a=b", "- x", "[Q] {a}", "", "007"])
def test_an_override_that_is_text_stays_text(load, text):
    assert load(DATASET, f"env.prompt={text}").env.options["prompt"] == (text or None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("loop: {learing_rate: 1}", "triage.yaml: unknown key loop.learing_rate. Did you mean loop.learning_rate?"),
        ("loop: {temperature: 1}", "unknown key loop.temperature. Did you mean sampling.temperature?"),
        ("learning_rate: 1", "unknown key learning_rate. Did you mean loop.learning_rate?"),
        (
            "loop: {loss: {name: importance_sampling, clip_low_threshold: 1}}",
            "unknown key loop.loss.clip_low_threshold",
        ),
        ("loop: {loss: {name: ppo, clip_high_threshold: 0.2}}", "loop.loss.clip_high_threshold should be greater"),
        ("loop: {loss: pppo}", "loop.loss: unknown loss 'pppo'. Did you mean ppo?"),
        ("loop: {value_coef: 1}", "value_coef would be ignored, because the advantage grpo has no critic"),
        ("loop: {advantage: {name: grpo, gamma: 0.9}}", "unknown key loop.advantage.gamma"),
        ("loop: {kl_target: 1}", "must start above 0"),
        ("eval: {samples: 4}", "need a temperature above 0"),
        ("loop: {group_size: 1}", "group_size must be at least 2"),
        ("loop: {batch_size: 2, num_substeps: 3}", "num_substeps (3) can't exceed batch_size (2)"),
        ("loop: {iterations: many}", "loop.iterations should be a valid integer"),
        ("loop: {iterations: true}", "iterations must be a number"),
        ("loop: {learning_rate: nan}", "loop.learning_rate should be a finite number"),
        ("loop: 3", "loop should be a section"),
        ("sampling: {temperature: 0}", "training needs a temperature above 0"),
        ("model: {lora_rank: 0, lora_head: true}", "lora_head would be ignored"),
        ("model: {name: ./absent}", "there is no model folder"),
        ("seed: 1\nseed: 2", "line 3: the key seed is set twice"),
        ("seed: ${absent}", "seed can't be filled in"),
        ("loop:\n\tepochs: 2", "Indent with spaces"),
        ("seed: [1", "triage.yaml, line"),
        ("extends: triage.yaml", "circle"),
        ("extends: absent.yaml", "absent.yaml: No such file"),
    ],
)
def test_a_wrong_config_is_refused_with_its_place_and_a_fix(load, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load("env: arithmetic\n" + text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "env is required"),
        ("env: sapwood:Env", "must define episode and tasks"),
        ("env: {name: arithmetic, reward: 'shlex:quote'}", "must take (completion, row)"),
        ("env: dataset", "env.path is required"),
        ("env: {path: a.csv}", "name the environment"),
        ("env: {name: dataset, path: a.csv, promt: x}", "unknown key env.promt. Did you mean env.prompt?"),
        ("env:\n  name: dataset\n  prompt: {question}", "put it in quotes"),
        ("env: {name: dataset, path: a.csv, reward: 'absent.py:f'}", "env.reward: there is no file"),
        ("env: {name: math_tasks, tasks: [{prompt: a}]}", "env.tasks.0.answer is required"),
    ],
)
def test_a_wrong_environment_is_refused(load, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(text)


def test_a_fault_is_blamed_on_where_it_was_written(load):
    with pytest.raises(InputError, match=r"^command line: unknown key loop\.iteration\."):
        load("env: arithmetic", "loop.iteration=3")
    with pytest.raises(InputError, match="key=value"):
        load("env: arithmetic", "loop.iterations")


def test_an_installed_package_registers_through_an_entry_point(load, tmp_path, monkeypatch):
    (tmp_path / "plugin-1.dist-info").mkdir()
    (tmp_path / "plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    (tmp_path / "plugin-1.dist-info/entry_points.txt").write_text("[sapwood.rewards]\nbrevity = a_plugin:brevity\n")
    (tmp_path / "a_plugin.py").write_text("def brevity(completion, row): return -len(completion)")
    monkeypatch.syspath_prepend(tmp_path)
    assert load(DATASET, "env.reward=brevity").env.options["reward"].bind()("abc", {}) == -3


def test_a_built_in_name_cannot_be_taken():
    with pytest.raises(InputError, match="built-in"):
        register_env("dataset")


@given(st.text(alphabet="${}\\a1e-.: \n#'\"é", min_size=1, max_size=8))
def test_a_saved_config_loads_as_the_same_one(tmp_path_factory, text):
    config = load_config({"env": {"name": "math_tasks", "tasks": [MathTask("1+1", "2")]}})
    options = config.env.options | {"system": text}
    config = config.model_copy(update={"env": type(config.env)(name="math_tasks", **options)})
    path = tmp_path_factory.mktemp("saved") / "config.yaml"
    path.write_text(config_to_yaml(config))
    assert load_config(path) == config


def test_a_saved_config_holds_no_secret(load, monkeypatch):
    @register_reward("judged")
    def judged(completion, row, *, url: str, api_key: str, max_tokens: int = 5): ...

    monkeypatch.setenv("JUDGE_TOKEN", "from-the-environment")
    overrides = ("env.reward=judged", "env.reward.url=http://judge/?t=${oc.env:JUDGE_TOKEN}")
    config = load(DATASET, *overrides, "env.reward.api_key=typed-in")
    saved = config_to_yaml(config)
    assert "from-the-environment" not in saved
    assert "typed-in" not in saved
    with pytest.raises(InputError, match=r"Give it as env\.reward\.api_key=VALUE"):
        load(saved)
    assert load(saved, "env.reward.api_key=typed-in") == config


@pytest.mark.parametrize(
    "url", ["https://me:sesame@judge/v1", "https://sesame@judge/v1", "https://judge/v1?api-key=sesame"]
)
def test_a_secret_inside_a_list_is_hidden_and_can_be_given_again(load, url):
    config = load(DATASET, f"env.reward=[exact_match, {{name: judge, url: '{url}', model: big, rubric: Be kind}}]")
    saved = config_to_yaml(config)
    assert "sesame" not in saved
    with pytest.raises(InputError, match=r"Give it as env\.reward\.parts\.1\.url=VALUE"):
        load(saved)
    assert load(saved, f"env.reward.parts.1.url={url}") == config


@pytest.mark.parametrize("text", ["a-secret\\${oc.env:HOME}", "\\a-secret\\", "$a-secret\\{x}a-secret\\\\"])
def test_hiding_a_secret_changes_no_escape_around_it(text, tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_KEY", "a-secret\\")
    config = load_config({"env": "arithmetic", "sampling": {"stop": escaped(text)}})
    (tmp_path / "saved.yaml").write_text(saved := config_to_yaml(config))
    assert "a-secret" not in saved and load_config(tmp_path / "saved.yaml").sampling.stop == (text,)
