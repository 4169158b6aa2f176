"""The port of a TRL script in docs/start/coming-from.md: its size, and that both its sides run."""

import json
import re
import shutil
from pathlib import Path

import datasets
import pytest

from sapwood.runs.run_folder import Run

PAGE = Path(__file__).parents[2] / "docs/start/coming-from.md"
(DIFF,) = (block.splitlines() for block in re.findall(r"```diff\n(.*?)```", PAGE.read_text(), re.DOTALL))
SHORTER = {"200": "2", "256": "8"}


def script(side):
    """With fewer steps and shorter replies."""
    source = "\n".join(line[1:] for line in DIFF if line[:1] in (side, " ", ""))
    return re.sub("|".join(SHORTER), lambda found: SHORTER[found[0]], source)


@pytest.fixture(autouse=True)
def local_model_and_data(folder_of, tmp_path, monkeypatch):
    """Folders with the hub's names are taken before the hub is asked."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    shutil.copytree(folder_of("long"), "Qwen/Qwen2.5-0.5B-Instruct")
    (data := Path("openai/gsm8k")).mkdir(parents=True)
    (data / "README.md").write_text("---\nconfigs:\n- config_name: main\n  data_files: train.jsonl\n---\n")
    rows = ({"question": f"What is {n} + 1?", "answer": f"Add one.\n#### {n + 1}"} for n in range(8))
    (data / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))


def test_the_port_changes_under_ten_lines_counting_those_removed_and_those_added():
    changed = [line for line in DIFF if line[:1] in ("+", "-")]
    assert len(changed) < 10
    assert all(len(line) <= 120 and ";" not in line for line in changed)
    assert "trl" not in script("+") and "sapwood" not in script("-")


def test_the_ported_script_trains_on_the_rewards_of_its_own_functions():
    exec(script("+"), names := {"__name__": "__main__"})
    run = Run("gsm8k")
    assert [(line["episodes"], line["reward_correct"]) for line in run.metrics()] == [(8, 0)] * 2
    assert [line["reward"] for line in run.metrics()] == pytest.approx(
        [-x["reply_tokens"] / 1000 for x in run.metrics()]
    )
    assert run.rollouts.read(1, "train")[0]["calls"][0]["messages"] in list(names["dataset"]["prompt"])


@pytest.mark.slow
def test_the_original_script_trains_with_trl():
    exec(script("-").replace('"gsm8k", ', '"gsm8k", use_cpu=True, bf16=False, '), names := {"__name__": "__main__"})
    state = names["trainer"].state
    assert (state.global_step, state.log_history[-1]["rewards/correct/mean"]) == (2, 0)
    assert -0.008 - 1e-6 <= state.log_history[-1]["rewards/brief/mean"] < 0
