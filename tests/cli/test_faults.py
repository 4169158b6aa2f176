"""What goes wrong around a run gives a message that names it, and loses nothing."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

import pytest
import torch
from safetensors.torch import load_file
from servers import SAPWOOD, LoopbackServer
from typer.testing import CliRunner

import sapwood
from sapwood.cli.main import app
from sapwood.commands.export import export
from sapwood.config.saving import config_to_yaml
from sapwood.net.addresses import listen
from sapwood.runs.run_folder import Run
from sapwood.runs.saved_model import SavedModel


def weights(run, step):
    return next(run.checkpoint_path(step).glob("*.safetensors")).read_bytes()


@contextmanager
def no_room_past(size):
    """Writes are cut short and then fail, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(("size", "file"), [(100, "metrics.jsonl"), (2600, "metrics.jsonl"), (30_000, "step_000004")])
def test_a_full_disk_names_the_file_and_the_run_goes_on_exactly(config_of, tmp_path, size, file):
    settings = "checkpoint={every_steps: 2, keep_last: 1}", "eval.every_steps=0", "rollouts.max_mb=0"
    whole = sapwood.train(config_of(*settings, "loop.iterations=6", f"output_dir={tmp_path}/whole"))
    run = sapwood.train(config_of(*settings, "loop.iterations=2"))
    with pytest.raises((sapwood.SapwoodError, OSError), match=rf"can't \w+ \S+{file}: .*too large"), no_room_past(size):
        sapwood.resume(run.folder, ["loop.iterations=6"])
    assert weights(sapwood.resume(run.folder, ["loop.iterations=6"]), 6) == weights(whole, 6)
    assert [line["step"] for line in run.metrics()] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("merge", [False, True])
def test_an_export_to_a_full_disk_leaves_nothing(config_of, tmp_path, merge):
    saved = SavedModel.find(sapwood.train(config_of("loop.iterations=1", "eval.every_steps=0")).folder)
    with pytest.raises(OSError, match=r"can't write \S+out: .*too large"), no_room_past(5000):
        export(saved, tmp_path / "to" / "out", merge=merge)
    assert os.listdir(tmp_path / "to") == []


@pytest.mark.skipif(not (os.getuid() or shutil.which("bwrap")), reason="root can write anywhere but a read-only mount")
def test_a_read_only_folder_is_refused_before_any_work_and_can_still_be_exported(config_of, tmp_path):
    (tmp_path / "config.yaml").write_text(config_to_yaml(config := config_of("loop.iterations=1")))
    run = sapwood.train(config).folder
    wrapper = [] if os.getuid() else ["bwrap", "--dev-bind", "/", "/", "--ro-bind", run, run]
    subprocess.run(["chmod", "-R", "a-w", run], check=True)
    try:
        training = ["train", tmp_path / "config.yaml", f"output_dir={run}/new"]
        for arguments in training, ["resume", run], ["eval", run], ["export", run, run / "out"]:
            done = subprocess.run([*wrapper, *SAPWOOD, *arguments], capture_output=True, text=True)
            assert (done.returncode, done.stderr.startswith(f"error: can't write to {run}")) == (2, True), done.stderr
        assert subprocess.run([*wrapper, *SAPWOOD, "export", run, tmp_path / "out"]).returncode == 0
    finally:
        subprocess.run(["chmod", "-R", "u+w", run], check=True)


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        codes = {"gated": "GatedRepo", "missing": "RepoNotFound", "adapter": "EntryNotFound"}
        name = self.path.split("/")[2]
        self.send_response({"gated": 403, "down": 502}.get(name, 404))
        self.send_header("X-Error-Code", codes.get(name, ""))
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


def load_each(url, cache, *names):
    """In a process of its own, since the hub's library reads its settings once."""
    script = """if True:
        import sys
        from sapwood import InputError
        from sapwood.system import hub
        for name in sys.argv[1:]:
            try:
                with hub.loading(name):
                    from sapwood import Model
                    print("loaded", Model(name).name)
            except InputError as error:
                print(error)"""
    environment = os.environ | {"HF_ENDPOINT": url, "HF_HOME": str(cache), "HF_HUB_CACHE": str(cache), "HF_TOKEN": ""}
    environment |= {"HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
    return subprocess.run([sys.executable, "-c", script, *names], env=environment, capture_output=True, text=True)


def test_a_missing_or_gated_model_is_named_with_what_to_do(tmp_path):
    with LoopbackServer(Hub) as hub:
        lines = load_each(hub.url, tmp_path, "a/gated", "a/missing", "a/adapter", "a/down", "a b").stdout.splitlines()
    causes = ("gated. Accept its terms", "no such model. Check the spelling", "no config.json", "502", "owner/name")
    assert all(cause in line for cause, line in zip(causes, lines, strict=True)), lines


def test_a_cached_model_loads_with_no_network(folder_of, tmp_path):
    shutil.copytree(folder_of("llama"), tmp_path / "models--a--cached/snapshots" / ("0" * 40))
    (tmp_path / "models--a--cached/refs").mkdir()
    (tmp_path / "models--a--cached/refs/main").write_text("0" * 40)

    class HangsUp(BaseHTTPRequestHandler):
        def handle(self):
            pass

    with LoopbackServer(HangsUp) as hub:
        done = load_each(hub.url, tmp_path, "a/cached", "a/other")
    loaded, refused = done.stdout.splitlines()
    assert (loaded, done.stderr.count("Using the cached copy of a/cached")) == ("loaded a/cached", 1)
    assert "can't be reached" in refused and "not in the cache" in refused


def test_a_model_whose_download_was_cut_short_is_refused(folder_of, tmp_path):
    os.truncate(shutil.copytree(folder_of("llama"), tmp_path / "cut") / "model.safetensors", 999)
    with pytest.raises(sapwood.InputError, match="can't load the model"):
        sapwood.Model(tmp_path / "cut")


@pytest.mark.parametrize("command", [["serve"], ["ui", "."], ["task-app", "app.py"]], ids=lambda words: words[0])
def test_a_port_in_use_is_named(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "import sapwood\napp = sapwood.TaskApp(task_app_id='a')\napp.task_generator(lambda index: None)"
    source += "\napp.tool('done')(lambda: {'reward': 1})"
    (tmp_path / "app.py").write_text(source)
    with listen("127.0.0.1", 0) as taken:
        port = taken.getsockname()[1]
        error = CliRunner().invoke(app, [*command, "--port", str(port)]).exception
    assert isinstance(error, sapwood.InputError)
    assert f"port {port}: Address already in use. Stop" in str(error)


@pytest.mark.parametrize("world", ["text", "control"])
def test_a_gradient_that_is_not_finite_stops_the_run_with_every_step_saved(config_of, tmp_path, world):
    broken = []

    @sapwood.register_policy_loss("breaks")
    def breaks(batch):
        return -batch.advantages * batch.logprobs * (torch.inf if broken else 1)

    settings = ["loop={iterations: 5, loss: breaks}", "checkpoint={every_steps: 2, keep_last: 1}", "eval.every_steps=0"]
    control = {
        "env": {"name": "gymnasium", "id": "CartPole-v1"},
        "control": {"horizon": 8},
        "output_dir": tmp_path / "run",
    }
    config = config_of(*settings) if world == "text" else sapwood.load_config(control, [*settings, "loop.epochs=1"])
    with pytest.raises(sapwood.SapwoodError, match="gradient of step 4 was NaN or infinite, and was not applied"):
        sapwood.train(config, on_step=lambda line: line["step"] == 3 and broken.append(True))
    run = Run(config.output_dir)
    assert run.checkpoint_steps() == [2, 4]
    assert [run.metrics()[-1][key] for key in ("updates", "grad_norm")] == [0, None]
    assert all(x.isfinite().all() for x in load_file(next(run.checkpoint_path(4).glob("*.safetensors"))).values())
    broken.clear()
    assert sapwood.resume(run.folder).metrics()[-1]["updates"]


def test_a_signal_stops_cloning_which_never_waits(tmp_path):
    config = {"env": {"name": "metaworld", "task": "reach-v3"}, "output_dir": tmp_path, "eval": {"every_steps": 0}}
    settings = ["control={expert_episodes: 1, max_episode_steps: 8}", "loop={iterations: 50, epochs: 1}"]
    with pytest.raises(KeyboardInterrupt):
        sapwood.train(sapwood.load_config(config, settings), on_step=lambda _: os.kill(os.getpid(), signal.SIGTERM))
    assert Run(tmp_path).checkpoint_steps() == [1]


def test_a_damaged_description_is_reported(config_of):
    run = sapwood.train(config_of("loop.iterations=1", "eval.every_steps=0"))
    (run.folder / "run.json").write_text(json.dumps({"format_version": 1}))
    with pytest.raises(sapwood.InputError, match=r"run\.json is damaged"):
        sapwood.resume(run.folder)
