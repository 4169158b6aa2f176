"""Importing Sapwood changes nothing in the process. What a command needs is set as it starts."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import sapwood
from sapwood.sdk.connection import Connection

EVERY_MODULE = """
import importlib, logging, os, pkgutil, signal

import inspect_ai.model, matplotlib.figure, torch, torch._dynamo, transformers.modeling_utils  # these set variables
from transformers import AttentionInterface, AttentionMaskInterface


def state():
    return {
        "variables": dict(os.environ),
        "attention": [list(AttentionInterface()), list(AttentionMaskInterface())],
        "torch": [torch.get_num_threads(), torch.get_default_dtype(), torch.get_rng_state().tolist()],
        "logging": [(x.level, x.handlers[:]) for x in map(logging.getLogger, ["", "sapwood", "transformers"])],
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "plots": matplotlib.rcParams._get("backend"),
    }


before = state()
import sapwood

names = [x.name for x in pkgutil.walk_packages(sapwood.__path__, "sapwood.") if not x.name.endswith("__main__")]
assert len(list(map(importlib.import_module, names))) > 200
after = state()
print([name for name in before if before[name] != after[name]], after["variables"].keys() - before["variables"].keys())
"""


def test_importing_every_module_changes_no_global_state(tmp_path):
    (tmp_path / ".env").write_text("FROM_THE_FILE=1\n")
    bare = {name: os.environ[name] for name in ("PATH", "HOME")}
    assert (
        subprocess.check_output([sys.executable, "-c", EVERY_MODULE], text=True, env=bare, cwd=tmp_path) == "[] set()\n"
    )


def task_app():
    app = sapwood.TaskApp("app")
    app.task_generator(lambda index: None)
    app.tool("answer", description="Answers.")(lambda: 1.0)
    return app.asgi_app("127.0.0.1")


@pytest.mark.parametrize(
    "make",
    [
        lambda: sapwood.load_config({"env": "task_app"}).env.bind()(),
        lambda: sapwood.load_config({"env": {"name": "remote", "address": "127.0.0.1:1"}}).env.bind()(),
        task_app,
        lambda: Connection.to("http://127.0.0.1:1", None),
    ],
    ids=["task app env", "remote env", "task app", "service connection"],
)
def test_a_script_reads_its_dot_env_file_when_it_makes_something_that_needs_a_key(tmp_path, monkeypatch, make):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {})
    (tmp_path / ".env").write_text("ENVIRONMENT_API_KEY=a-key\nSAPWOOD_API_KEY=a-key\n")
    make()
    assert os.environ["ENVIRONMENT_API_KEY"] == "a-key"


def test_a_script_that_gives_its_keys_has_its_environment_left_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {})
    (tmp_path / ".env").write_text("FROM_THE_FILE=1\n")
    Connection.to("http://127.0.0.1:1", "a-key")
    sapwood.load_config({"env": {"name": "task_app", "api_key": "a-key"}}).env.bind()()
    assert os.environ == {}


def test_the_public_names_load_from_a_zip_file(tmp_path):
    archive = shutil.make_archive(tmp_path / "code", "zip", Path(sapwood.__file__).parents[1], "sapwood")
    script = "import sapwood; print(sapwood.__file__, sapwood.InputError.__name__)"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, env={"PYTHONPATH": archive})
    assert printed == f"{archive}/sapwood/__init__.py InputError\n"
