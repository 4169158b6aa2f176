"""`sapwood init`, and what a wheel holds. scripts/test-install goes on to real environments."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from typer.testing import CliRunner

from sapwood import InputError, load_config
from sapwood.cli.main import app
from sapwood.commands.starters import templates, write_template

ROOT = Path(__file__).parents[2]
EXTRAS = "datasets pyarrow math_verify jsonschema bm25s gymnasium mujoco metaworld ray inspect_ai wandb peft"


def test_a_wheel_has_every_file_and_trains_outside_the_checkout_with_no_extra(folder_of, tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    own = [x for x in (ROOT / "src").rglob("*") if x.is_file() and "__pycache__" not in x.parts]
    assert [path for path in own if not (site / path.relative_to(ROOT / "src")).exists()] == []
    (site / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({EXTRAS.split()}))")

    def sapwood(*arguments):
        command, environment = [sys.executable, "-m", "sapwood", *arguments], os.environ | {"PYTHONPATH": str(site)}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert "train first_run.yaml" in sapwood("init").stdout
    done = sapwood(
        "train", "first_run.yaml", f"model.name={folder_of('llama')}", "loop.iterations=1", "eval.max_tasks=2"
    )
    assert done.returncode == 0, done.stderr
    refused = sapwood("train", "first_run.yaml", "env.reward=math")
    assert (refused.returncode, 'pip install "sapwood[rewards]"' in refused.stderr) == (2, True)


@pytest.mark.parametrize("name", sorted(templates()))
def test_every_template_loads_where_it_is_written_and_keeps_its_runs_there(name, tmp_path, monkeypatch):
    monkeypatch.setattr("sapwood.config.choice.require_extra", lambda *_: None)  # such as ManiSkill or LIBERO
    monkeypatch.chdir(tmp_path)
    configs = list(map(load_config, write_template(name, Path())))
    assert all(config.output_dir.parent == tmp_path / "runs" for config in configs)
    assert configs[-1].model.init_from in (None, configs[0].output_dir)


def test_init_overwrites_nothing_and_explains_a_wrong_name(tmp_path):
    arguments = ["init", "first_run.yaml", str(tmp_path / "new")]
    assert [CliRunner().invoke(app, arguments).exit_code for _ in range(2)] == [0, 0]
    (tmp_path / "flow_clone.yaml").write_text("mine")
    with pytest.raises(InputError, match=r"flow_clone\.yaml already exists"):
        write_template("flow_grpo", tmp_path)
    assert (tmp_path / "flow_clone.yaml").read_text() == "mine"
    assert not (tmp_path / "flow_grpo.yaml").exists()
    with pytest.raises(InputError, match="Did you mean cartpole"):
        write_template("cartpol", tmp_path)
    listed = dict(line.split(maxsplit=1) for line in CliRunner().invoke(app, ["init", "--list"]).stdout.splitlines())
    assert listed.keys() >= templates().keys() and listed["cartpole"].startswith("PPO on CartPole")
