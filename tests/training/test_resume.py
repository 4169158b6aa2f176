import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from resuming import outcome, stop_after

from sapwood import InputError, SapwoodError, TrainingClient, register_reward, resume, train

EVERY_STEP = ("loop.iterations=4", "checkpoint.every_steps=1", "eval.every_steps=2")


@register_reward("varied")
def varied(completion, row):
    return sum(completion.encode()) % 7


@pytest.mark.parametrize(
    "overrides",
    [
        ["loop.beta_kl=0.1", "loop.lr_schedule=linear"],
        ["model.lora_rank=0", "loop.beta_kl=0.1", "loop.kl_mode=loss", "loop.num_substeps=2", "loop.epochs=2"],
    ],
    ids=["lora", "full"],
)
def test_a_signal_saves_and_resuming_equals_an_unbroken_run(config_of, tmp_path, overrides):
    task = ("env.holdout=0.5", "env.choices=null", "env.reward=varied", "scoring.workers=1")
    settings = (*task, "loop.iterations=4", "eval.every_steps=2", *overrides)
    expected = outcome(train(config_of(*settings)))
    assert all(line["updates"] for line in expected[0])
    assert expected[0][-1]["kl"] != 0
    for step, number in [(1, signal.SIGINT), (2, signal.SIGTERM), (3, signal.SIGTERM)]:
        run = stop_after(config_of(*settings, f"output_dir={tmp_path}/{step}"), step, number)
        assert os.listdir(run.checkpoints_folder) == [f"step_{step:06d}"]
        assert outcome(resume(run.folder)) == expected


def test_resuming_a_hybrid_model_whose_sequences_are_cut_equals_an_unbroken_run(config_of, folder_of, tmp_path):
    settings = (f"model.name={folder_of('qwen3_5')}", "model.token_budget=8", "loop.group_size=12")
    expected = outcome(train(config_of(*settings, f"output_dir={tmp_path}/whole")))
    assert any(0 < line["tokens_recomputed"] < line["tokens_computed"] for line in expected[0][1:])
    assert outcome(resume(stop_after(config_of(*settings), 1).folder)) == expected


def test_a_finished_run_can_be_moved_and_extended(config_of, tmp_path):
    expected = outcome(train(config_of(*EVERY_STEP, f"output_dir={tmp_path}/whole")))
    moved = train(config_of(*EVERY_STEP, "loop.iterations=2")).folder.rename(tmp_path / "moved")
    assert outcome(resume(moved, ["loop.iterations=4"])) == expected
    assert outcome(resume(moved)) == expected
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("file", ["adapter_model.safetensors", "trainer_state.pt", "metadata.json"])
def test_a_checkpoint_that_is_cut_short_is_passed_over_with_the_reason(config_of, caplog, file):
    run = train(config_of(*EVERY_STEP))
    expected = outcome(run)
    os.truncate(run.checkpoints_folder / "step_000004" / file, 40)
    with (run.folder / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 5, "rew')
    steps = []
    assert outcome(resume(run.folder, on_step=lambda line: steps.append(line["step"]))) == expected
    assert steps == [4]
    assert f"step 4 is damaged: {file}" in caplog.text


def test_a_failed_save_publishes_nothing_and_prunes_nothing(config_of, monkeypatch):
    run = train(config_of(*EVERY_STEP, "loop.iterations=2", "checkpoint.keep_last=1"))

    def fill_the_disk(client, folder):
        (folder / "adapter_model.safetensors").write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(TrainingClient, "save_state", fill_the_disk)
        with pytest.raises(SapwoodError, match="No space left"):
            resume(run.folder, ["loop.iterations=4"])
    assert os.listdir(run.checkpoints_folder) == ["step_000002"]
    assert [line["step"] for line in resume(run.folder).metrics()] == [1, 2, 3, 4]


def test_a_batch_that_fails_whole_does_not_end_a_resumed_run(config_of, tmp_path):
    @register_reward("one_bad_row")
    def one_bad_row(completion, row):
        return len(completion) / ("3" not in row["prompt"])

    settings = ("env={reward: one_bad_row, holdout: 0}", "loop={batch_size: 1, iterations: 16}", "scoring.workers=1")
    expected = outcome(train(config_of(*settings, f"output_dir={tmp_path}/whole")))
    bad_step = max(line["step"] for line in expected[0] if not line["episodes"])
    assert outcome(resume(stop_after(config_of(*settings), bad_step - 1).folder)) == expected


def test_an_override_that_fails_at_once_is_not_kept(config_of):
    run = train(config_of())
    before = run.config_path.read_text()
    with pytest.raises(InputError, match="token id 9999"):
        resume(run.folder, ["loop.iterations=4", "env.choices=null", "sampling.stop_token_ids=[9999]"])
    assert run.config_path.read_text() == before


def test_scores_from_before_a_change_of_scoring_are_marked(config_of):
    run = train(config_of())
    assert resume(run.folder, ["loop.iterations=4", "eval.every_steps=1"]).identity().comparable_from == 0
    assert resume(run.folder, ["loop.iterations=5", "eval.max_tasks=1"]).identity().comparable_from == 5
    assert resume(run.folder, ["loop.iterations=6"]).identity().comparable_from == 5


def test_changed_data_is_reported(config_of):
    config = config_of()
    run = train(config)
    data = Path(config.env.options["path"])
    data.write_text(data.read_text().replace("Question 5?,no", "Question 5?,yes"))
    with pytest.raises(InputError, match=r"rows\.csv have changed"):
        resume(run.folder, ["loop.iterations=4"])
    assert len(resume(run.folder, ["loop.iterations=4"], allow_changed_tasks=True).metrics()) == 4


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.lora_rank=8", "can't change within a run"),
        ("model.name={other}", "other base weights"),
        ("loop.iterations=2", "already at step 3"),
        ("output_dir=elsewhere", "its own folder"),
    ],
)
def test_a_refused_override_leaves_the_run_as_it_was(config_of, folder_of, override, message):
    run = train(config_of())
    before = outcome(run), run.config_path.read_text()
    with pytest.raises(InputError, match=message):
        resume(run.folder, [override.format(other=folder_of("qwen2"))])
    assert (outcome(run), run.config_path.read_text()) == before


@pytest.mark.parametrize("file", ["run.json", "checkpoints/step_000003/metadata.json"])
def test_a_newer_format_is_refused_not_treated_as_damage(config_of, file):
    run = train(config_of())
    (run.folder / file).write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="newer Sapwood"):
        resume(run.folder)
    assert os.listdir(run.checkpoints_folder) == ["step_000003"]


def test_an_existing_run_or_a_folder_in_use_is_never_overwritten(config_of, tmp_path):
    run = train(config_of())
    expected = outcome(run)
    with pytest.raises(InputError, match="already holds a run"):
        train(config_of())
    assert outcome(run) == expected

    mine = shutil.copytree(run.folder / "eval", tmp_path / "mine")
    (mine / "config.yaml").write_text("mine")
    with pytest.raises(InputError, match="not empty"):
        train(config_of(f"output_dir={mine}"))
    with pytest.raises(InputError, match="not a run folder"):
        resume(mine)
    assert sorted(os.listdir(mine)) == ["config.yaml", "inline_eval.csv", "latest_replies.json", "tasks"]
