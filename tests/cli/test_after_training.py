"""`eval`, `export`, `chat` and `sweep`. The commands run in this process, which spares each an import of torch."""

import csv
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from peft import PeftModel
from typer.testing import CliRunner

from sapwood import InputError, Model, OfflineEvaluator, TrainingClient, train
from sapwood.cli.main import app
from sapwood.commands import launch
from sapwood.config.saving import config_to_yaml
from sapwood.core.records import Episode, Score
from sapwood.engine.tree.prefix_tree import build_tree
from sapwood.runs.intervals import paired_gain
from sapwood.runs.metrics import RewardsByTask, summarise
from sapwood.runs.run_folder import Run

LEARNED = ("loop={iterations: 12, learning_rate: 3e-3}", "checkpoint.every_steps=4", "eval.every_steps=4")
INSPECT_TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import GenerateConfig
from inspect_ai.scorer import exact
from inspect_ai.solver import generate

@task
def refusals():
    samples = [Sample(input=f"Question {i}?", target="no") for i in range(4)]
    return Task(samples, solver=generate(), scorer=exact(), config=GenerateConfig(max_tokens=1))
"""


def sapwood(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture
def says_no(config_of, tmp_path, folder_of):
    """A run whose model freely answers "no"."""
    line = '{{"messages": [{{"role": "user", "content": "Question {}?"}}, {{"role": "assistant", "content": "no"}}]}}\n'
    (tmp_path / "chats.jsonl").write_text("".join(map(line.format, range(8))))

    def run(*overrides):
        env = f"env={{name: supervised, path: '{tmp_path}/chats.jsonl'}}"
        loop = "loop={iterations: 20, learning_rate: 1e-2, group_size: 1}"
        return train(config_of(env, loop, "model.lora_head=true", "eval.every_steps=20", *overrides))

    return run


def test_offline_scores_equal_inline_ones_and_the_base_model_is_read_once(config_of, monkeypatch):
    run = train(config_of(*LEARNED, "eval={samples: 4, temperature: 1}", "env.holdout=0.5"))
    (run.checkpoints_folder / "step_000004").rename(run.checkpoints_folder / "zz_mine")
    loads, load = [], transformers.AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM, "from_pretrained", lambda *a, **k: loads.append(a) or load(*a, **k)
    )

    rows = OfflineEvaluator(run.folder).evaluate()
    assert [row["checkpoint"] for row in rows] == ["base", "zz_mine", "step_000008", "step_000012"]
    assert all(inline.items() <= row.items() for inline, row in zip(run.evaluations(), rows, strict=True))
    assert len(loads) == 1
    assert (
        0 < rows[-1]["gain_low"] <= rows[-1]["gain"] == pytest.approx(rows[-1]["reward_mean"] - rows[0]["reward_mean"])
    )
    assert (rows[0]["constant_reward"], rows[-1]["pass@4"]) == (1, 1)

    inline_columns = list(table(run.folder / "eval/inline_eval.csv")[0])
    assert list(table(run.folder / "eval/offline_eval.csv")[0])[: len(inline_columns) + 1] == [
        "checkpoint",
        *inline_columns,
    ]
    assert (run.folder / "eval/offline_eval.png").read_bytes().startswith(b"\x89PNG")


def test_pass_at_k_and_the_paired_gain_by_hand():
    def groups(*rewards):
        return [[Episode(i, Score.of(reward)) for reward in task] for i, task in enumerate(rewards)]

    row = summarise(0, groups([1, 0, 0, 0], [0, 0, 0, 0]))
    assert (row["pass@1"], row["pass@2"], row["pass@4"]) == (0.125, 0.25, 0.5)
    ends = groups([0], [10], [20], [None]), groups([1], [12], [23], [99])
    gain = paired_gain(*(RewardsByTask.of(end).rewards for end in ends))
    assert (gain.mean, gain.low, gain.high) == pytest.approx([2, 2 - 1.96 / 3**0.5, 2 + 1.96 / 3**0.5], abs=1e-3)


def test_eval_overlays_runs_and_reports_a_damaged_checkpoint_but_scores_the_rest(config_of, tmp_path, caplog):
    run = train(config_of(*LEARNED))
    other = shutil.copytree(run.folder, tmp_path / "lr=2")
    os.truncate(run.checkpoints_folder / "step_000008/trainer_state.pt", 99)
    result = sapwood("eval", run.folder, other, "eval.max_tasks=1")
    assert result.exit_code == 0
    assert "step_000008 is damaged, and is not scored: trainer_state.pt" in caplog.text
    assert "best constant answer earns 1.000" in result.stdout
    rows = table(run.folder / "eval/offline_eval.csv")
    assert [(row["global_step"], row["episodes"]) for row in rows] == [("0", "1"), ("4", "1"), ("12", "1")]
    assert len(table(other / "eval/offline_eval.csv")) == 4
    assert (run.folder / "eval/comparison.png").exists()


def test_an_inspect_task_scores_checkpoints_inline_offline_and_from_inspects_own_command(says_no, tmp_path):
    (tmp_path / "task.py").write_text(INSPECT_TASK)
    run = says_no(f"eval.inspect={tmp_path}/task.py")
    assert [row["refusals/exact/mean"] for row in run.evaluations()] == [0, 1]

    assert sapwood("eval", run.folder, f"eval.inspect={tmp_path}/task.py@refusals").exit_code == 0
    rows = table(run.folder / "eval/offline_eval.csv")
    assert [row["refusals/exact/mean"] for row in (rows[0], rows[-1])] == ["0.0", "1.0"]

    command = [
        Path(sys.executable).with_name("inspect"),
        "eval",
        "task.py",
        "--model",
        "sapwood/run",
        "--display",
        "plain",
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert "1.000" in result.stdout, result.stdout + result.stderr


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"lora_rank": 4, "lora_alpha": 12, "lora_head": True}),
        ("llama", {"lora_rank": 4}),
        ("gpt2", {"lora_rank": 4, "lora_alpha": 12, "lora_head": True}),
        ("llama", {"lora_rank": 0}),
    ],
    ids=str,
)
def test_both_exports_give_the_trained_logits_without_sapwood(config_of, folder_of, tmp_path, architecture, settings):
    base = folder_of(architecture)
    model = [f"model.name={base}", *(f"model.{key}={value}" for key, value in settings.items())]
    run = train(config_of(*model, "loop={learning_rate: 3e-3, advantage: gae}"))
    client = TrainingClient(Model(base, device="cpu"), **settings)
    client.load_state(run.checkpoints_folder / "step_000003")
    tokens = torch.tensor([[5, 6, 7, 8, 9]])
    tree = build_tree(tokens.numpy())
    with torch.no_grad(), client.model.using(client._weights):
        trained = client.model.logits(client.model.backend.forward(tree, {}))

    load = transformers.AutoModelForCausalLM.from_pretrained
    assert sapwood("export", run.folder, tmp_path / "plain").exit_code == 0
    assert sapwood("export", run.checkpoints_folder / "step_000003", tmp_path / "merged", "--merge").exit_code == 0
    plain = (
        PeftModel.from_pretrained(load(base), tmp_path / "plain") if settings["lora_rank"] else load(tmp_path / "plain")
    )
    for exported in (plain, load(tmp_path / "merged")):
        torch.testing.assert_close(exported(tokens).logits[0], trained, atol=1e-4, rtol=0)
    assert (load(base)(tokens).logits[0] - trained).abs().max() > 0.01
    assert len({path.stat().st_mode for path in (tmp_path / "merged").iterdir()}) == 1
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template == tiny.CHAT_TEMPLATE


def test_export_needs_no_data_and_overwrites_nothing(config_of, tmp_path):
    run = train(config_of("checkpoint.every_steps=2"))
    (tmp_path / "rows.csv").unlink()
    assert "step_000002" in sapwood("export", run.folder, tmp_path / "out", "--step", 2).stdout
    with pytest.raises(InputError, match="already exists"):
        sapwood("export", run.folder, tmp_path / "out")
    with pytest.raises(InputError, match=r"of step 9\. Its steps: 2, 3"):
        sapwood("export", run.folder, tmp_path / "other", "--step", 9)


def test_chat_talks_to_the_trained_model_and_survives_too_long_a_line(says_no):
    result = sapwood("chat", says_no().folder, input=f"Question 1?\n{'x' * 600}\n/new\n\nQuestion 2?\n")
    assert (result.exit_code, result.stdout) == (0, "no\nno\n")
    assert "context holds 512" in result.stderr


def test_chat_keeps_to_the_runs_choices_unless_freed(config_of):
    folder = train(config_of()).folder
    assert sapwood("chat", folder, input="Hi\n").stdout in ("yes\n", "no\n")
    assert sapwood("chat", folder, "--free", "--max-tokens", 9, input="Hi\n").stdout not in ("yes\n", "no\n")


def test_a_sweep_runs_its_grid_resumes_and_compares(config_of, tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text(config_to_yaml(config_of()))
    folder = tmp_path / "sweep"
    command = ("sweep", tmp_path / "config.yaml", "loop.learning_rate=1e-3,3e-3", "env.system==1,'a, b'", "seed=1")
    command += ("--output-dir", folder)
    steps, record = [], Run.record_step

    def count_and_interrupt(run, step, *more):
        record(run, step, *more)
        steps.append(step)
        if len(steps) == 4:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(Run, "record_step", count_and_interrupt)
    assert sapwood(*command).exit_code == 1
    result = sapwood(*command)
    assert (result.exit_code, steps) == (0, [1, 2, 3] * 4)
    rows = table(folder / "sweep.csv")
    assert [(row["loop.learning_rate"], row["env.system"]) for row in rows[:2]] == [
        ("1e-3", "'=1"),
        ("1e-3", "''a, b'"),
    ]
    assert [row["global_step"] for row in rows] == ["3"] * 4
    assert launch.resumed_config(folder / rows[3]["run"], []).env.options["system"] == "a, b"
    assert (folder / "sweep.png").exists()

    with pytest.raises(InputError, match="other settings"):
        sapwood(*command, "loop.beta_kl=0.1")
    with pytest.raises(InputError, match="group_size must be at least 2"):
        sapwood("sweep", tmp_path / "config.yaml", "loop.group_size=2,1", "--output-dir", tmp_path / "none")
    judge = ("env.reward={name: judge, url: 'http://127.0.0.1/v1', model: m, rubric: r}", "env.reward.api_key=k1,k2")
    with pytest.raises(InputError, match="can't hold a secret"):
        sapwood("sweep", tmp_path / "config.yaml", *judge, "--output-dir", tmp_path / "none")
    assert not (tmp_path / "none").exists()
