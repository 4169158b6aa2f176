"""A run's account: how it ended, which of its scores compare, and their gain."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import sapwood
from sapwood import InputError, OfflineEvaluator, SapwoodError, Traits, resume, train
from sapwood.commands.export import export
from sapwood.rewards.bounds import bounds_of
from sapwood.runs.account import Account
from sapwood.runs.intervals import mean_interval, paired_gain
from sapwood.runs.run_folder import Run
from sapwood.runs.saved_model import SavedModel
from sapwood.system.source_digest import source_digest

LEARNS = ("loop.learning_rate=0.02", "env.holdout=0.5")


def steps_of(account):
    return [row["global_step"] for row in account.scores]


def stop_at(step, error=KeyboardInterrupt):
    """An `on_step` that ends the run once that step is taken."""

    def on_step(metrics):
        if metrics["step"] == step:
            raise error

    return on_step


def forget_modules(folder):
    """As a new process would."""
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__file__", "")).startswith(str(folder)):
            del sys.modules[name]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_gain_is_paired_and_outlasts_the_rollout_log(config_of):
    run = train(config_of(*LEARNS))
    before, after = ([episode["reward"] for episode in run.rollouts.read(step, "eval")] for step in (0, 3))
    shutil.rmtree(run.folder / "rollouts")
    account = Account.of(run)
    assert (account.state, account.headline, steps_of(account)) == ("finished", "Finished at step 3.", [0, 3])
    assert (account.gain.mean, account.gain.tasks) == (np.mean(after) - np.mean(before), 4) and account.gain.mean > 0


def test_a_stopped_run_says_that_its_weights_are_unscored_until_eval_scores_them(config_of):
    config = config_of(*LEARNS, "loop.iterations=9")
    with pytest.raises(KeyboardInterrupt):
        train(config, on_step=stop_at(2))
    account = Account.of(run := Run(config.output_dir))
    assert (account.headline, account.gain) == ("Stopped at step 2 of 9. Step 2 is saved.", None)
    assert account.result()["latest"]["step"] == 0 and "step 2 have no held-out score" in account.notes[0]

    written = contents(run.folder)
    rows = OfflineEvaluator(run.folder).evaluate()
    OfflineEvaluator(run.folder, ["eval.max_tasks=2"]).evaluate()
    assert written.items() <= contents(run.folder).items()
    result = Account.of(run).result()
    assert (result["latest"]["step"], result["latest"]["offline"]) == (2, True)
    assert (result["gain"]["mean"], result["gain"]["low"]) == (rows[-1]["gain"], rows[-1]["gain_low"])
    assert "differed in eval.max_tasks" in result["notes"][0] and "no held-out score" not in str(result["notes"])


def test_a_failure_is_recorded_without_secrets_and_a_refused_resume_leaves_a_run_finished(config_of, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "hush-hush-1234")
    config = config_of()
    with pytest.raises(ZeroDivisionError):
        train(config, on_step=stop_at(2, ZeroDivisionError("with hush-hush-1234")))
    account = Account.of(run := Run(config.output_dir))
    assert account.state == "failed" and "ZeroDivisionError: with" in account.error and "hush" not in account.error
    assert Account.of(resume(run.folder)).result()["error"] is None
    with pytest.raises(InputError, match="already at step 3"):
        resume(run.folder, ["loop.iterations=2"])
    assert Account.of(run).state == "finished"


def test_a_run_that_recorded_no_end_is_running_only_while_it_is_locked(config_of):
    states = []
    run = train(config_of(), on_step=lambda _: states.append(Account.of(Run(config_of().output_dir)).state))
    run.status_path.write_text('{"format_version": 1, "state": "running"}')
    assert {*states} == {"running"} and Account.of(run).state == "ended unexpectedly"


def test_editing_a_file_that_the_reward_imports_breaks_the_scores_and_a_comment_does_not(config_of, tmp_path):
    (tmp_path / "prices.py").write_text("BONUS = 1\n")
    body = "def pay(completion, row):\n    from prices import BONUS\n    return BONUS + len(completion)\n"
    (tmp_path / "pay.py").write_text(body)
    reward = f"env.reward=[exact_match, {tmp_path}/pay.py:pay]"
    run = train(config_of(reward, "loop.iterations=1", "scoring.workers=1"))

    (tmp_path / "pay.py").write_text(f"# Pays by length.\n{body}\nif __name__ == '__main__':\n    print(1)\n")
    assert steps_of(Account.of(resume(run.folder, ["loop.iterations=2"]))) == [0, 1, 2]
    (tmp_path / "prices.py").write_text("BONUS = 100\n")
    account = Account.of(resume(run.folder, ["loop.iterations=3"]))
    assert (steps_of(account), account.gain, account.history.span) == ([3], None, "step 3")
    assert [each.text for each in account.breaks] == ["After step 2, the code of env.reward.parts.1 changed"]

    OfflineEvaluator(run.folder).evaluate()  # scores every checkpoint with the new reward
    account = Account.of(run)
    assert steps_of(account) == [0, 1, 2, 3] and abs(account.gain.mean) <= 2 and account.first["reward_mean"] > 100


def test_a_digest_follows_a_packages_own_imports_and_skips_sapwoods_code(tmp_path, monkeypatch):
    (package := tmp_path / "graders").mkdir()
    (package / "__init__.py").touch()
    (package / "main.py").write_text("import json\nfrom . import scale\ndef grade(completion, row): return 1\n")
    (package / "scale.py").write_text("TOP = 1")
    monkeypatch.syspath_prepend(tmp_path)
    grade = sapwood.get_reward("graders.main:grade")
    first = source_digest(grade)
    (package / "unused.py").write_text("TOP = 3")
    assert source_digest(grade) == first
    (package / "scale.py").write_text("TOP = 2")
    assert source_digest(grade) != first and source_digest(sapwood.get_reward("exact_match")) is None
    forget_modules(tmp_path)


def test_a_step_that_is_first_scored_after_a_change_belongs_to_the_new_scores(config_of):
    config = config_of("loop.iterations=2", "checkpoint.every_steps=1", "eval.every_steps=0")
    run = resume(train(config).folder, ["loop.iterations=3", "eval.every_steps=1", "sampling.max_new_tokens=5"])
    account = Account.of(run)
    assert steps_of(account) == [2, 3] and account.breaks[0].text == "After step 2, sampling.max_new_tokens changed"


def test_a_change_whose_steps_are_redone_leaves_no_break(config_of):
    run = train(config_of("loop.iterations=1"))
    with pytest.raises(KeyboardInterrupt):
        resume(run.folder, ["loop.iterations=4", "eval.max_tasks=1"], on_step=stop_at(2))
    shutil.rmtree(run.checkpoint_path(2))  # as after a kill
    assert Account.of(run).breaks and not Account.of(resume(run.folder, ["eval.max_tasks=256"])).breaks


def test_runs_compare_only_on_the_same_held_out_tasks_and_scoring(config_of, tmp_path):
    def account(name, *overrides):
        return Account.of(train(config_of("loop.iterations=1", f"output_dir={tmp_path / name}", *overrides)))

    first = account("a")
    assert first.differences(account("b", "seed=4", "loop.learning_rate=0.1")) == []
    assert first.differences(account("c", "env.holdout=0.5")) == ["the held-out tasks", "env.holdout"]


def questions(run, kind):
    episodes = (episode for step in run.rollouts.steps(kind) for episode in run.rollouts.read(step, kind))
    return {episode["calls"][0]["messages"][-1]["content"] for episode in episodes}


@pytest.fixture
def forty_rows(tmp_path):
    (path := tmp_path / "forty.csv").write_text("prompt,answer\n" + "".join(f"Item {i}?,no\n" for i in range(40)))
    return f"env.path={path}", "loop.group_size=2", "loop.iterations=2", "loop.batch_size=6"


def test_a_warm_start_and_its_own_start_keep_their_training_tasks_out_of_the_scores(config_of, tmp_path, forty_rows):
    def trained(name, *overrides):
        return train(config_of(*forty_rows, f"output_dir={tmp_path / name}", *overrides))

    first = trained("first", "env.holdout=0.1")
    second = trained("second", f"model.init_from={first.folder}", "env.holdout=0.1", "seed=1", "env.system=Be brief.")
    seen, unaffected = questions(first, "train") | questions(second, "train"), trained("cold", "env.holdout=0.5")
    third = trained("third", f"model.init_from={second.folder}", "env.holdout=0.5")
    leaked = questions(unaffected, "eval") & seen
    assert leaked and questions(third, "eval") == questions(unaffected, "eval") - seen
    assert Account.of(third).notes[0].startswith(f"{len(leaked)} of the 20 held-out tasks had been trained on")

    shutil.rmtree(first.folder), shutil.rmtree(second.folder)
    account = Account.of(resume(third.folder, ["loop.iterations=3"]))
    assert steps_of(account) == [0, 2, 3] and {row["episodes"] for row in account.scores} == {20 - len(leaked)}
    assert OfflineEvaluator(third.folder).evaluate()[-1]["episodes"] == 20 - len(leaked)


def test_a_wider_holdout_scores_nothing_that_the_run_has_trained_on(config_of, forty_rows):
    run = train(config_of(*forty_rows, "env.holdout=0.1"))
    seen = questions(run, "train")
    resume(run.folder, ["env.holdout=0.6", "loop.iterations=3"], allow_changed_tasks=True)
    scored = {episode["calls"][0]["messages"][-1]["content"] for episode in run.rollouts.read(3, "eval")}
    assert 4 < len(scored) < 24 and not scored & seen and Account.of(run).breaks[0].has_new_tasks


def test_a_start_whose_training_is_not_recorded_is_named(config_of, tmp_path):
    source = train(config_of("loop.iterations=1"))
    for name in ("provenance.json", "trained_tasks.jsonl", "status.json"):  # as an early release left it
        (source.folder / name).unlink()
    assert Account.of(source).state == "finished"
    run = train(config_of("loop.iterations=1", f"model.init_from={source.folder}", f"output_dir={tmp_path}/next"))
    assert "model.init_from was trained on is not recorded" in Account.of(run).notes[0]


@sapwood.register_advantage("across_groups")
@Traits(compares_group=False)
def across_groups(groups):
    return [group.totals - 0.5 for group in groups]


class Halves(sapwood.Env):
    """Half of the tasks always earn 1, and the others 0."""

    def tasks(self):
        return [sapwood.Task(f"Task {i}", i % 2) for i in range(12)]

    async def episode(self, task, policy, rng):
        await policy.chat(task.messages, choices=["yes", "no"])
        return task.answer


sapwood.register_env("halves")(Halves)


@pytest.mark.parametrize(("advantage", "has_signal"), [("across_groups", True), ("rloo", False)])
def test_the_diagnosis_knows_the_traits_of_the_users_own_advantage(config_of, advantage, has_signal):
    run = train(config_of("env=halves", f"loop.advantage={advantage}", "loop.batch_size=6", "loop.group_size=2"))
    assert ("no_signal" not in [finding.rule for finding in Account.of(run).findings]) == has_signal


@pytest.mark.parametrize(
    ("means", "bounds", "low", "high"),
    [
        ([0.9, 1.0, 0.4], None, 0.403, 1.0),
        ([*[500] * 5, 380], None, 440.8, 500),
        ([*[-200] * 5, -120], None, -200, -160.53),
        ([10, 10, 10, 9], None, 9.26, 10.24),
        ([0, 0, 0], (0, 0.1), 0, 0.1),
        ([1.5, 0.5], (0, 1.5), 0.02, 1.5),
        ([3, 5, 10], None, 1.92, 10.08),
        ([3, 5, 10], (0, 1), 1.92, 10.08),
    ],
)
def test_an_interval_stays_within_what_a_reward_can_be(means, bounds, low, high):
    assert mean_interval(means, bounds) == pytest.approx((low, high), abs=0.01)


def test_a_gains_interval_stays_within_the_rewards_range():
    gain = paired_gain(dict.fromkeys(range(4), 0), dict(enumerate([1, 1, 1, 0])))
    assert (gain.mean, gain.low, gain.high) == pytest.approx((0.75, 0.26, 1), abs=1e-3)
    parts = [{"name": "exact_match", "weight": 2}, {"name": "token_f1", "weight": -0.5}]
    assert bounds_of(sapwood.RewardChoice.parse(parts)) == (-0.5, 2)


def test_a_project_moved_with_its_run_goes_on_and_exports(folder_of, tmp_path):
    shutil.copytree(folder_of("llama"), (old := tmp_path / "old") / "base")
    (old / "rows.csv").write_text("prompt\n" + "".join(f"Line {i}\n" for i in range(8)))
    (old / "length.py").write_text("def reward(completion, row):\n    return len(completion)\n")
    env = {"name": "dataset", "path": "rows.csv", "choices": ["yes", "no"], "reward": "length.py:reward"}
    config = {"output_dir": "runs/one", "model": {"name": "./base"}, "env": env, "loop": {"iterations": 1}}
    (old / "config.yaml").write_text(json.dumps(config | {"scoring": {"workers": 1}}))
    train(old / "config.yaml")
    new = old.rename(tmp_path / "new")

    export(SavedModel.find(new / "runs/one"), tmp_path / "adapter", merge=False)
    exported = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert exported["base_model_name_or_path"] == str(new / "base")
    assert steps_of(Account.of(resume(new / "runs/one", ["loop.iterations=2"]))) == [0, 1, 2]

    shutil.rmtree(new / "base")
    export(SavedModel.find(new / "runs/one"), tmp_path / "alone", merge=False)
    with pytest.raises(InputError, match=r"runs/one/config\.yaml: there is no model folder .*new/base"):
        export(SavedModel.find(new / "runs/one"), tmp_path / "whole", merge=True)
    forget_modules(tmp_path)


def test_a_moved_simulator_is_the_same_task(tmp_path):
    (old := tmp_path / "old").mkdir()
    shutil.copy(Path(__file__).parents[1] / "toys.py", old / "worlds.py")
    env, loop = {"name": "gymnasium", "id": f"{old}/worlds.py:Corridor"}, {"iterations": 1, "batch_size": 2}
    train(
        {"output_dir": str(old / "run"), "env": env, "loop": loop, "control": {"horizon": 32}, "eval": {"max_tasks": 2}}
    )
    run = resume(old.rename(tmp_path / "new") / "run", ["loop.iterations=2"])
    assert steps_of(Account.of(run)) == [0, 1, 2]
    forget_modules(tmp_path)


def test_a_checkpoint_that_is_being_read_is_pruned_only_afterwards(config_of, tmp_path):
    config, held, steps = config_of("loop.iterations=5", "checkpoint={every_steps: 1, keep_last: 1}"), [], {}

    def on_step(metrics):
        run = Run(config.output_dir)
        steps[metrics["step"]] = run.checkpoint_steps()
        if metrics["step"] == 2:
            held.append(SavedModel.find(run.folder))
        if metrics["step"] == 4:
            export(held.pop(), tmp_path / "out", merge=False)

    train(config, on_step=on_step)
    assert (steps[4], steps[5]) == ([1, 3], [4]) and (tmp_path / "out/adapter_model.safetensors").exists()


def test_an_export_removes_what_a_killed_one_left(config_of, tmp_path):
    saved = SavedModel.find(train(config_of("loop.iterations=1")).folder)
    (left := tmp_path / ".out.partial/model").mkdir(parents=True)
    (left / "half.safetensors").touch()
    export(saved, tmp_path / "out", merge=False)
    assert not left.parent.exists() and not (tmp_path / "out/half.safetensors").exists()


def test_eval_keeps_its_gifs_apart_from_those_of_training(tmp_path):
    config = {"env": {"name": "gymnasium", "id": "CartPole-v1"}, "loop": {"iterations": 1, "batch_size": 2}}
    control = {"horizon": 32, "max_episode_steps": 4}
    run = train(config | {"output_dir": str(tmp_path / "run"), "control": control, "eval": {"max_tasks": 1, "gifs": 1}})
    written = contents(run.folder)
    (evaluator := OfflineEvaluator(run.folder, ["control.max_episode_steps=2"])).evaluate()
    assert written.items() <= contents(run.folder).items() and len(list(evaluator.gifs_folder.glob("*.gif"))) == 2


def test_a_damaged_record_is_named(config_of):
    run = train(config_of("loop.iterations=1"))
    (run.folder / "provenance.json").write_text('{"format_version": 1, "periods": 3}')
    with pytest.raises(SapwoodError, match=r"provenance\.json is damaged"):
        Account.of(run)
