"""Each rule fires on a real run that has its fault, and on none that is healthy."""

import re
from dataclasses import replace
from pathlib import Path

import faults
import pytest
from typer.testing import CliRunner

import sapwood
from sapwood.cli.main import app
from sapwood.config.saving import config_to_yaml
from sapwood.runs.diagnosis import RULES, History, diagnose

ROOT = Path(__file__).parents[2]
FAULTS = {
    "no_signal": ("flat", ["loop.beta_kl=0.1"], "100% of groups had equal rewards, 0.25.*group_size"),
    "one_answer": ("", ["loop={iterations: 14, learning_rate: 0.03}"], "gave the same reply.*loop.learning_rate"),
    "entropy_collapse": ("", ["loop={iterations: 14, learning_rate: 0.03}"], "entropy fell.*loop.entropy_coef"),
    "runaway_kl": ("free", ["loop={iterations: 25, learning_rate: 0.05, beta_kl: 1e-4}"], "KL.*loop.beta_kl"),
    "cut_off": ("free", [], "hit the length limit.*sampling.max_new_tokens from 6"),
    "failing_rewards": ("unscored", [], "failed, most as unscored.*env.reward"),
    "held_out_falls": (
        "opposite",
        ["loop={iterations: 12, learning_rate: 0.01}", "eval={every_steps: 4, temperature: 1, samples: 8}"],
        "rose from.*fell from.*keep_best",
    ),
}


@pytest.fixture
def faulty(folder_of, tmp_path):
    base = {
        "output_dir": str(tmp_path / "run"),
        "model": {"name": str(folder_of("llama")), "lora_rank": 4},
        "loop": {"iterations": 5, "batch_size": 8, "group_size": 4, "learning_rate": 1e-3},
        "sampling": {"max_new_tokens": 6},
    }
    return lambda fault, *overrides: sapwood.load_config(
        base | {"env": {"name": f"{faults.__file__}:Faulty", "fault": fault}}, overrides
    )


def rules(history):
    return [finding.rule for finding in diagnose(history)]


def ever_found(run):
    """At any step, and not only at the end."""
    whole = History.of(run)
    return {
        rule
        for step in range(len(whole.lines) + 1)
        for rule in rules(
            replace(
                whole, lines=whole.lines[:step], evaluations=[x for x in whole.evaluations if x["global_step"] <= step]
            )
        )
    }


@pytest.mark.parametrize("rule", FAULTS)
def test_a_rule_fires_on_its_fault_with_its_evidence_and_a_setting(faulty, caplog, rule):
    fault, overrides, words = FAULTS[rule]
    found = {finding.rule: finding for finding in diagnose(History.of(sapwood.train(faulty(fault, *overrides))))}
    assert re.search(words, str(found[rule]))
    assert caplog.text.count(found[rule].title) == 1


def test_a_policy_that_scores_otherwise_than_it_draws_is_found(tmp_path):
    config = {
        "output_dir": str(tmp_path / "run"),
        "env": {"name": "gymnasium", "id": "CartPole-v1"},
        "policy": f"{faults.__file__}:Dropping",
        "loop": {"iterations": 2, "advantage": "grpo", "batch_size": 2, "epochs": 1, "num_substeps": 1},
    }
    assert rules(History.of(sapwood.train(config))) == ["logprob_gap"]
    assert {rule.__name__ for rule in RULES} == {*FAULTS, "logprob_gap", "solved", "stuck_class"}


@pytest.mark.parametrize(("pattern", "found"), [("yes|no", "solved"), ("maybe", "no_signal")])
def test_equal_rewards_are_no_fault_at_the_top_of_the_rewards_range(config_of, pattern, found):
    loop = "loop={iterations: 5, batch_size: 8, group_size: 4}"
    config = config_of(loop, "env.reward=regex", f"env.reward.pattern={pattern}")
    assert {"solved", "no_signal"} & set(rules(History.of(sapwood.train(config)))) == {found}


def test_ppo_with_a_reward_that_never_changes_has_no_signal(tmp_path):
    config = {"output_dir": str(tmp_path / "run"), "env": {"name": "gymnasium", "id": "MountainCar-v0"}}
    quick = ["loop={iterations: 2, epochs: 1, num_substeps: 1, batch_size: 2}", "eval.every_steps=0"]
    (finding,) = diagnose(History.of(sapwood.train(sapwood.load_config(config, quick))))
    assert "every episode got the reward -200" in finding.evidence


@pytest.mark.parametrize(("advantage", "found"), [("grpo", ["no_signal"]), ("reinforce++", []), ("raw", [])])
def test_equal_rewards_within_groups_are_a_fault_only_where_groups_are_compared(advantage, found):
    loop = {"iterations": 5, "batch_size": 8, "group_size": 4, "advantage": {"name": advantage}, "kl_target": None}
    lines = [{"reward": 0.5, "reward_std": 0.5, "groups": 8, "groups_constant": 8, "updates": 1}] * 5
    assert rules(History({"loop": loop}, lines, [])) == found


@pytest.mark.parametrize(
    ("policy", "key"), [({"std": 1}, " (policy.std)."), ({"noise_level": 1}, "level)."), ({}, "noise.")]
)
def test_the_advice_names_the_policys_own_option_for_its_noise(policy, key):
    loop = {"iterations": 5, "batch_size": 8, "group_size": 4, "advantage": {"name": "grpo"}, "kl_target": None}
    lines = [{"reward": 0.0, "reward_std": 0.0, "groups": 8, "groups_constant": 8, "updates": 0}] * 5
    (finding,) = diagnose(History({"loop": loop, "control": {}, "policy": policy}, lines, []))
    assert finding.advice.endswith(key)


def test_a_published_policys_gap_in_half_precision_is_blamed_on_its_dtype():
    loop = {"iterations": 5, "batch_size": 8, "group_size": 1, "advantage": {"name": "gae"}, "kl_target": None}
    lines = [{"logprob_gap": 2.0, "logprob_gap_mean": 0.8, "float_bits": 16, "updates": 1}] * 5
    (finding,) = diagnose(History({"loop": loop, "control": {}, "policy": {"dtype": "auto"}}, lines, []))
    assert "policy.dtype" in finding.advice


def test_steps_from_before_a_fix_are_not_held_against_a_resumed_run(faulty, caplog):
    run = sapwood.train(faulty("flat"))
    caplog.clear()
    sapwood.resume(run.folder, ["env.fault=opposite", "loop.iterations=6"])
    assert caplog.messages == ["Since step 5, env.fault changed. Later scores are not compared with earlier ones."]
    assert rules(History.of(run)) == []


def test_a_continuous_policys_noise_is_reported_and_can_collapse(tmp_path):
    config = {"output_dir": str(tmp_path / "run"), "env": {"name": "gymnasium", "id": "MountainCarContinuous-v0"}}
    quick = ["loop={iterations: 5, epochs: 1, num_substeps: 1}", "control.horizon=8", "eval.every_steps=0"]
    history = History.of(sapwood.train(sapwood.load_config(config, [*quick, "policy={std: 0.1, chunk: 3}"])))
    assert history.lines[0]["action_noise"] == pytest.approx(0.1, rel=1e-3)
    assert history.lines[0]["entropy"] < 0 and rules(history) == []
    history.lines.extend([history.lines[-1] | {"action_noise": 0.005}] * 5)
    assert rules(history) == ["entropy_collapse"]


def test_a_run_that_learns_has_no_finding_and_a_fault_that_passes_is_dropped(faulty):
    run = sapwood.train(faulty("", "eval.every_steps=1"))
    assert not ever_found(run)
    history = History.of(run)
    history.lines[0] |= {"logprob_gap": 0.3}
    assert rules(history) == ["logprob_gap"]
    history.lines.append(history.lines[-1])
    assert rules(history) == []

    history.lines[:] = [
        line | {"float_bits": 16, "logprob_gap": 3.0, "logprob_gap_mean": 0.04} for line in history.lines
    ]
    assert rules(history) == []  # in half precision, a large batch always has a few large gaps
    history.lines[-1] |= {"logprob_gap_mean": 0.2}
    assert rules(history) == ["logprob_gap"]


@pytest.mark.parametrize(("last", "found"), [(500, ["held_out_falls"]), (270, [])])
def test_a_held_out_fall_is_not_set_against_a_training_reward_that_fell_with_it(last, found):
    loop = {"iterations": 15, "batch_size": 8, "group_size": 1, "advantage": {"name": "gae"}, "kl_target": None}
    lines = [{"reward": reward, "reward_std": 1, "updates": 1} for reward in [210] * 5 + [500] * 5 + [last] * 5]
    evaluations = [
        {"global_step": 5 * n, "reward_mean": score, "reward_low": score - 5, "reward_high": score + 5}
        for n, score in enumerate([10, 500, 499, 280])
    ]
    assert rules(History({"loop": loop}, lines, evaluations)) == found


@pytest.mark.slow
@pytest.mark.parametrize("config", ["rl/first_run.yaml", "control/cartpole.yaml"])
def test_no_rule_ever_fires_on_the_quickstart_or_cartpole(tmp_path, config):
    run = sapwood.train(sapwood.load_config(ROOT / "configs" / config, [f"output_dir={tmp_path / 'run'}"]))
    assert not ever_found(run)


def invoke(command, config, tmp_path, *more):
    (tmp_path / "config.yaml").write_text(config_to_yaml(config))
    result = CliRunner().invoke(app, [command, str(tmp_path / "config.yaml"), *more], catch_exceptions=False)
    return " ".join(result.stdout.split())


def test_the_summary_repeats_the_findings(faulty, tmp_path):
    assert "There is no learning signal In steps 1 to 5" in invoke("train", faulty("flat"), tmp_path)


def test_check_shows_the_first_step_of_the_run_and_keeps_nothing(faulty, tmp_path):
    shown = invoke("check", config := faulty(""), tmp_path)
    assert not config.output_dir.exists()
    run = sapwood.train(config)
    line, before = run.metrics()[0], run.evaluations()[0]
    assert f"Reward {line['reward']:.3f}, with a spread of {line['reward_std']:.3f}, from 0 to 1 in 32" in shown
    assert f"Signal {8 - line['groups_constant']} of 8 groups" in shown
    assert f"Held out {before['reward_mean']:.3f}" in shown and "Constant answer 1.000" in shown
    assert run.rollouts.read(1, "train")[0]["calls"][0]["messages"][0]["content"] in shown and "? n 1 y 0" in shown
    assert "5 steps of" in shown and "GB at the peak" in shown and "No fault" in shown


def test_check_says_when_there_is_no_signal(faulty, tmp_path):
    shown = invoke("check", faulty("flat"), tmp_path, "--groups", "3")
    assert "0 of 3 groups" in shown and "There is no learning signal In step 1" in shown


@pytest.mark.parametrize("name", ["cartpole", "push_clone"])
def test_check_takes_a_simulator(tmp_path, name):
    quick = ["eval.max_tasks=2", "loop.epochs=1", "env.workers=0", "control.max_episode_steps=20"]
    shown = invoke("check", sapwood.load_config(ROOT / f"configs/control/{name}.yaml", quick), tmp_path)
    assert "Held out" in shown and "Signal" not in shown and "No fault" in shown
