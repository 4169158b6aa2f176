import asyncio
import csv
import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from sapwood import InputError, LoopConfig, SapwoodError, register_advantage, register_reward, train
from sapwood.core.records import Episode, Score
from sapwood.runs.metrics import summarise
from sapwood.training.step import learning_rate

FREE = "env.choices=null"


@register_reward("constant")
def constant(completion, row):
    return {"reward": 0.35, "step": 9, "=cmd()": 1}


@register_reward("flaky")
def flaky(completion, row):
    if row["prompt"] == "Question 3?":
        raise ValueError("bad row " + os.environ.get("JUDGE_API_KEY", ""))
    return None if completion == "no" else 1.0


@register_reward("broken")
def broken(completion, row):
    return row["absent"]


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["loop.loss=importance_sampling", "loop.beta_kl=0.02"],
        ["loop.loss=cross_entropy", "model.lora_rank=0", "loop.beta_kl=0.02", "loop.kl_mode=loss"],
        ["model.share_prefixes=false", "loop.num_substeps=2", "loop.epochs=2", "loop.lr_schedule=cosine"],
    ],
    ids=" ".join,
)
def test_a_tiny_model_learns_a_held_out_task(config_of, overrides):
    sampled = ("eval.temperature=1", "eval.samples=32", "loop.iterations=12", "loop.learning_rate=3e-3")
    run = train(config_of(*sampled, *overrides))
    before, *_, after = run.evaluations()
    assert before["correct"] < 0.3 < 0.8 < after["correct"]
    assert all(line["logprob_gap"] < 1e-4 for line in run.metrics() if line["updates"])


def test_the_run_folder_holds_what_the_docs_say(config_of):
    run = train(config_of("loop.iterations=7", "eval.every_steps=3", "checkpoint.every_steps=2", "loop.beta_kl=0.1"))
    lines = [json.loads(line) for line in (run.folder / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6, 7]
    names = ["reward", "loss", "kl", "entropy", "grad_norm", "logprob_gap", "tokens_sampled", "step_seconds", "correct"]
    assert all(isinstance(lines[1][name], int | float) for name in names)
    assert 0 < lines[1]["tokens_computed"] < lines[1]["tokens_total"] / 4

    header, *rows = csv.reader((run.folder / "eval/inline_eval.csv").read_text().splitlines())
    assert ",".join(header) == "global_step,episodes,reward_mean,reward_std,reward_low,reward_high,correct"
    assert [row[:2] for row in rows] == [[step, "2"] for step in "0367"]

    assert sorted(os.listdir(run.folder / "checkpoints")) == ["step_000004", "step_000006", "step_000007"]
    metadata = json.loads((run.folder / "checkpoints/step_000007/metadata.json").read_text())
    assert (metadata["format_version"], metadata["global_step"]) == (2, 7)
    assert set(metadata["checksums"]) == {"trainer_state.pt", "adapter_model.safetensors", "adapter_config.json"}
    assert (run.folder / "reward.png").read_bytes().startswith(b"\x89PNG")

    trained = {episode["task"] for step in range(1, 8) for episode in run.rollouts.read(step, "train")}
    assert trained.isdisjoint(episode["task"] for episode in run.rollouts.read(7, "eval"))
    assert len(trained) == 6


def test_zero_turns_evaluation_off_and_saves_only_the_last_step(config_of):
    run = train(config_of("eval.every_steps=0", "checkpoint.every_steps=0"))
    assert (run.evaluations(), os.listdir(run.folder / "checkpoints")) == ([], ["step_000003"])


def test_rollouts_stay_within_their_limit(config_of):
    run = train(config_of("rollouts.max_mb=0.002", "loop.iterations=10"))
    assert sum(path.stat().st_size for path in (run.folder / "rollouts").iterdir()) <= 2000
    assert (len(run.rollouts.read(1, "train")), len(run.rollouts.read(10, "train"))) == (0, 12)


@pytest.mark.parametrize(
    "kl", [[], ["loop.loss=dro"], ["loop.beta_kl=0.1"], ["loop.beta_kl=0.1", "loop.kl_mode=loss"]], ids=" ".join
)
def test_constant_groups_leave_weights_and_adam_alone_and_the_run_says_so(config_of, caplog, kl):
    run = train(config_of("env.reward=constant", "scoring.workers=1", "loop.weight_decay=0.1", FREE, *kl))
    last = run.folder / "checkpoints/step_000003"
    assert torch.load(last / "trainer_state.pt", weights_only=True)["adam"] == {}
    assert not any(x.any() for name, x in load_file(last / "adapter_model.safetensors").items() if "lora_B" in name)
    assert "no learning signal" in caplog.text
    assert "NaN" not in (run.folder / "metrics.jsonl").read_text()
    assert [(line["step"], line["env_step"], line["groups_constant"]) for line in run.metrics()][-1] == (3, 9, 2)
    assert ",'=cmd()" in (run.folder / "eval/inline_eval.csv").read_text()
    assert run.evaluations()[0]["=cmd()"] == 1


def test_a_loss_of_zero_raises_no_alarm_while_there_is_a_gradient(config_of, caplog):
    (line,) = train(config_of(FREE, "loop.iterations=1", "env.reward=first_byte", "scoring.workers=1")).metrics()
    assert line["loss"] == pytest.approx(0, abs=1e-3)
    assert line["grad_norm"] > 0
    assert "signal" not in caplog.text


@register_reward("first_byte")
def first_byte(completion, row):
    return sum(completion.encode()) % 7


def test_failed_episodes_are_counted_and_left_out(config_of, caplog, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "a-long-secret")
    run = train(
        config_of("env.reward=flaky", "scoring.workers=2", "env.holdout=0", "loop.group_size=2", "loop.iterations=8")
    )
    lines = run.metrics()
    assert sum(line["episodes_error"] for line in lines) == 4
    assert sum(line["episodes_unscored"] for line in lines) > 0
    assert sum(line["groups_single"] for line in lines) > 0
    assert {line["reward"] for line in lines} <= {1.0, None}
    logged = caplog.text + str([run.rollouts.read(step, "train") for step in range(1, 9)])
    assert "ValueError: bad row" in caplog.text
    assert "a-long-secret" not in logged


def test_a_reward_that_always_raises_stops_the_run_with_its_traceback(config_of):
    config = config_of("env.reward=broken", "scoring.workers=1")
    with pytest.raises(SapwoodError, match=r"(?s)in broken.*KeyError: 'absent'"):
        train(config)
    assert not config.output_dir.exists()


def test_a_reward_that_never_scores_is_skipped_and_then_stops_the_run(config_of, caplog):
    register_reward("forgetful")(lambda completion, row: None)
    with pytest.raises(SapwoodError, match=r"(?s)5 steps in a row got no reward.*the reward was None"):
        train(config_of("env.reward=forgetful", "scoring.workers=1", "loop.iterations=100"))
    assert "step 1 has no learning signal and is skipped: no episode had a reward" in caplog.text


def test_a_prompt_beyond_the_context_is_a_counted_skip_unless_all_are(config_of, folder_of):
    short = (f"model.name={folder_of('short')}", "env.holdout=0", "loop.batch_size=9", "loop.iterations=1")
    with pytest.raises(InputError, match=r"the prompt has 1\d\d tokens.* holds 64"):
        train(config_of(*short, "env.system=" + "x" * 80))
    with Path(config_of().env.options["path"]).open("a") as file:
        file.write("x" * 80 + ",yes\n")
    (line,) = train(config_of(*short)).metrics()
    assert (line["episodes"], line["episodes_too_long"]) == (48, 6)


def test_every_held_out_row_is_scored_once(config_of):
    run = train(config_of("env.holdout=0.625", "loop.batch_size=4", "loop.iterations=1"))
    assert [row["episodes"] for row in run.evaluations()] == [5, 5]
    assert len({episode["task"] for episode in run.rollouts.read(1, "eval")}) == 5


def test_tasks_weigh_alike_in_an_evaluation():
    def row(*groups):
        return summarise(0, [[Episode(0, Score.of({"reward": r, "hit": r})) for r in group] for group in groups])

    uneven = row([0.75, None, None], [0.25, 0.25, 0.25], [0.5, 0.5, 0.5])
    assert (uneven["episodes"], uneven["reward_mean"], uneven["hit"]) == (7, 0.5, 0.5)
    assert uneven["reward_high"] == pytest.approx(0.5 + 1.96 * 0.25 / 3**0.5, abs=1e-3)
    assert row([1], [0], [0.5])["reward_high"] == 1
    wilson = row(*[[1]] * 8, *[[0]] * 2)
    assert (wilson["reward_low"], wilson["reward_high"]) == pytest.approx((0.4902, 0.9433), abs=1e-4)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.8536, 0.5, 0.1464])],
)
def test_learning_rate_schedules(schedule, expected):
    config = LoopConfig(iterations=6, warmup_steps=2, learning_rate=1, lr_schedule=schedule)
    assert [learning_rate(config, step) for step in range(1, 7)] == pytest.approx([0.5, 1, *expected], abs=1e-4)


def test_a_registered_advantage_is_used_with_its_options(config_of):
    @register_advantage("shifted")
    def shifted(groups, *, baseline: float):
        return [group.totals - baseline for group in groups]

    run = train(config_of("loop.advantage={name: shifted, baseline: 0.25}", "loop.group_size=1", "loop.iterations=1"))
    assert [episode["reward"] - episode["advantage"] for episode in run.rollouts.read(1, "train")] == [0.25, 0.25]


def test_train_works_inside_a_running_event_loop_as_in_a_notebook(config_of):
    async def cell():
        return train(config_of())

    assert len(asyncio.run(cell()).metrics()) == 3
