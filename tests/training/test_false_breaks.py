"""What changes no held-out score must not part a run's scores, nor keep a sweep from going on."""

import json
import runpy
import shutil
from dataclasses import dataclass

import pytest

import sapwood
from sapwood import OfflineEvaluator, load_config, resume, train
from sapwood.cli.run_summary import print_account
from sapwood.commands.sweep import plan_sweep
from sapwood.config.saving import config_to_yaml
from sapwood.runs.account import Account
from sapwood.runs.conditions import Conditions
from sapwood.runs.run_folder import Run
from sapwood.system.source_digest import source_digest


def differences(before, after):
    return Conditions.of(before, "tasks").differences(Conditions.of(after, "tasks"))


@dataclass
class Marks:
    right: float = 1.0
    lengths: frozenset[int] = frozenset()


@sapwood.register_reward("with_options")
def with_options(
    completion, row, *, api_key: str = "", marks: Marks | None = None, ids: set[int] | None = None,
    ends=(".", "!"), signs=frozenset("+-*/"),
):  # fmt: skip
    return 0.0


@pytest.mark.parametrize(
    ("before", "after", "changed"),
    [
        ("env.reward.api_key=typed-key-123", "env.reward.api_key=${oc.env:GRADER_KEY}", []),
        ("env.reward.api_key=typed-key-123", "seed=1", []),
        ("env.reward.ids=[0, 8]", "env.reward.ids=[8, 0]", []),  # these collide, so a set keeps their order
        ("env.reward.marks={lengths: [0, 8]}", "env.reward.marks={lengths: [8, 0]}", []),
        ("env.reward.ends=[a, b]", "env.reward.ends=[b, a]", ["env.reward.ends"]),
        ("env.reward.marks={right: 1}", "env.reward.marks={right: 2}", ["env.reward.marks.right"]),
        ("seed=1", "sampling={temperature: 1.3, top_p: 0.9}", []),
    ],
)
def test_only_a_change_of_meaning_counts(config_of, monkeypatch, before, after, changed):
    monkeypatch.setenv("GRADER_KEY", "another-key-456")
    assert differences(*(config_of("env.reward=with_options", each) for each in (before, after))) == changed


def test_top_p_counts_when_evaluation_samples(config_of):
    sampled = "eval.temperature=1"
    assert differences(config_of(sampled), config_of(sampled, "sampling.top_p=0.9")) == ["sampling.top_p"]


def test_defaults_that_json_lacks_survive_saving(config_of, tmp_path):
    config = config_of("env.reward=[exact_match, with_options]")
    (saved := tmp_path / "saved.yaml").write_text(config_to_yaml(config))
    assert differences(config, load_config(saved)) == []


def test_a_task_app_may_move(config_of):
    first, moved = (config_of(f"env={{name: task_app, url: 'http://127.0.0.1:{n}', retries: {n}}}") for n in (7, 9))
    assert differences(first, moved) == []
    assert differences(first, config_of("env={name: task_app, floor_reward: -1}")) == ["env.floor_reward"]


SCRIPT = """
import sapwood
from pathlib import Path
from scale import SCALE
PRICES = {"yes": 1}
PRICES["no"] = 2
def price(completion): return PRICES[completion] * SCALE
def reward(completion, row): return price(Path(completion).name)
def main():
    sapwood.train({"output_dir": Path("first"), "loop": {"iterations": 5}})
found.append(digest(reward))
"""


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ('"iterations": 5', '"iterations": 9', False),
        ("import sapwood", "import sapwood\nfrom sapwood import resume\nSTEPS = 3", False),
        ('["no"] = 2', '["no"] = 3', True),
        ("* SCALE", "/ SCALE", True),
        ("SCALE = 1", "SCALE = 2", True),
    ],
)
def test_a_scripts_settings_are_no_part_of_its_reward(tmp_path, monkeypatch, old, new, counts):
    monkeypatch.syspath_prepend(tmp_path)
    found = []
    for text in (old, new):
        (tmp_path / "scale.py").write_text("SCALE = 1".replace(old, text))
        (script := tmp_path / "script.py").write_text(SCRIPT.replace(old, text))
        runpy.run_path(str(script), {"found": found, "digest": source_digest}, "__main__")
    assert (found[0] != found[1]) == counts


def test_a_moved_run_of_an_early_release_keeps_its_scores(config_of, tmp_path):
    (old := tmp_path / "old").mkdir()
    shutil.copy(tmp_path / "rows.csv", old)
    train(config_of(f"env.path={old}/rows.csv", f"output_dir={old}/run", "loop.iterations=1"))
    (old / "run/provenance.json").unlink()
    folder = old.rename(tmp_path / "new") / "run"
    OfflineEvaluator(folder).evaluate()
    assert Account.of(Run(folder)).other_offline == []
    assert Account.of(resume(folder, ["loop.iterations=2"])).first["global_step"] == 0


def test_a_sweep_goes_on_under_new_defaults_and_calls_no_trained_score_before(config_of, tmp_path, capsys):
    (file := tmp_path / "sweep.yaml").write_text(config_to_yaml(config_of("loop.iterations=1")))
    point = plan_sweep(file, ["seed=1,2"], tmp_path / "sweep")[0]
    run = train(point.config)
    saved = run.saved_config()
    saved["model"] |= {"token_budget": 1536, "cuda_graphs": False}  # the first release's defaults
    run.config_path.write_text(json.dumps(saved))
    assert plan_sweep(file, ["seed=1,2"], tmp_path / "sweep")[0].is_finished
    assert point.result()["reward_before"] is not None

    print_account(resume(run.folder, ["loop.iterations=2", "eval.max_tasks=1"]))
    assert point.result()["reward_before"] is None and "at step 2  reward" in capsys.readouterr().out


def test_the_summary_has_no_row_for_a_metric_that_only_an_earlier_reward_gave(config_of, capsys):
    print_account(run := train(config_of("loop.iterations=1")))
    assert "\ncorrect " in capsys.readouterr().out
    print_account(resume(run.folder, ["loop.iterations=2", "env.reward=with_options"]))
    assert "\ncorrect " not in (shown := capsys.readouterr().out) and "episodes scored" in shown
