"""The command line, in real processes."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from sapwood.config.loading import load_config
from sapwood.config.saving import config_to_yaml
from sapwood.runs.run_folder import Run

SAPWOOD = [sys.executable, "-m", "sapwood"]
CONFIGS = Path(__file__).parents[2] / "configs"


def sapwood(*arguments, **options):
    return subprocess.run([*SAPWOOD, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)


def start(*arguments):
    return subprocess.Popen(
        [*SAPWOOD, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)


@pytest.fixture
def config(config_of, tmp_path):
    (tmp_path / "config.yaml").write_text(config_to_yaml(config_of()))
    return tmp_path / "config.yaml"


def test_train_ends_with_scores_replies_a_curve_and_the_next_command(config, tmp_path):
    (tmp_path / "own.py").write_text("def reward(completion, row):\n    return {'reward': len(completion), '[b]': 1}")
    result = sapwood("train", config, "env.reward=own.py:reward", "env.prompt=[/x]\x1b {prompt}", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    for text in ("before (step 0)", "after (step 3)", "[b]", "[/x]", "run/reward.png", "resume run loop.iterations=6"):
        assert text in result.stdout
    assert "\x1b" not in result.stdout
    assert "step 3/3  reward" in result.stderr


def test_preview_prints_every_task(config):
    lines = [json.loads(line) for line in sapwood("preview", config).stdout.splitlines()]
    assert [(line["prompt"], line["answer"]) for line in lines] == [(f"Question {i}?", "no") for i in range(8)]
    assert sum(line["held_out"] for line in lines) == 2


def test_the_shipped_text_configs_load():
    assert json.loads(sapwood("preview", CONFIGS / "rl/first_run.yaml").stdout.splitlines()[0])["answer"]
    assert load_config(CONFIGS / "rl/gsm8k.yaml").env.options["reward"].name == "math"  # its data is on the hub


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--help"], 0, "preview"),
        (["preview", "{config}"], 0, "Question"),
        (["train", "{config}", "loop.learing_rate=1"], 2, "Did you mean loop.learning_rate?"),
        (["train", "{config}", "env.path=absent.csv"], 2, "absent.csv: No such file"),
        (["train", "absent.yaml"], 2, "can't read absent.yaml"),
        (["resume", "absent"], 2, "not a run folder"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_help_previews_and_refusals_never_import_torch(config, arguments, status, message):
    result = sapwood(*(a.format(config=config) for a in arguments), env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert imported.isdisjoint({"torch", "transformers", "matplotlib"})
    assert result.returncode == status
    assert message in result.stdout + result.stderr
    assert "Traceback" not in result.stderr


def test_a_second_process_cannot_write_a_run_and_sigterm_saves_it(config, tmp_path):
    run = Run(tmp_path / "run")
    with start("train", config, "loop.iterations=1000000", "checkpoint.every_steps=0") as trainer:
        try:
            wait_until(run.metrics, trainer)
            for second in (sapwood("resume", run.folder), sapwood("train", config)):
                assert second.returncode == 2
                assert "another process" in second.stderr
        finally:
            trainer.send_signal(signal.SIGTERM)
        errors = trainer.communicate(timeout=60)[1]
    step = len(run.metrics())
    assert trainer.returncode == 1
    assert f"with step {step} saved. To go on:" in errors
    assert "Traceback" not in errors
    assert os.listdir(run.checkpoints_folder) == [f"step_{step:06d}"]


@pytest.mark.slow
def test_a_run_killed_at_random_moments_ends_bit_identical(config, folder_of, tmp_path):
    kills = 20
    steps, rng = 8 * kills, random.Random(0)
    (tmp_path / "own.py").write_text("def reward(completion, row):\n    return sum(completion.encode()) % 7")
    settings = [
        f"model.name={folder_of('wide')}",
        f"env={{reward: '{tmp_path}/own.py:reward', choices: null}}",
        f"loop={{iterations: {steps}, beta_kl: 0.05}}",
        "checkpoint={every_steps: 2, keep_last: 1}",
        "eval.every_steps=3",
        "scoring.workers=2",
    ]
    whole, broken = Run(tmp_path / "whole"), Run(tmp_path / "run")
    assert sapwood("train", config, *settings, f"output_dir={whole.folder}").returncode == 0

    for kill in range(kills):
        with start("resume", broken.folder) if kill else start("train", config, *settings) as trainer:
            if kill == 0:  # while the model loads
                wait_until(broken.config_path.exists, trainer)
            else:
                wait_until(lambda: len(broken.metrics()) >= 4 * kill, trainer)  # noqa: B023
                if kill % 2:  # in the middle of saving or pruning
                    wait_until((broken.checkpoints_folder / ".partial").exists, trainer)
                else:
                    time.sleep(rng.uniform(0, 0.1))
            trainer.kill()
    assert sapwood("resume", broken.folder).returncode == 0

    weights = f"checkpoints/step_{steps:06d}/adapter_model.safetensors"
    assert (broken.folder / weights).read_bytes() == (whole.folder / weights).read_bytes()
    assert [(line["step"], line["updates"]) for line in broken.metrics()] == [(n + 1, 1) for n in range(steps)]
    assert broken.evaluations() == whole.evaluations()
