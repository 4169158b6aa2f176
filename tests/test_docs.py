"""The docs' examples run, on a tiny model, and their references are the code's."""

import os
import re
import shlex
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import PIL.Image
import pytest
import reference
import tiny
import torch
from safetensors.torch import load_file, save_file
from servers import SAPWOOD, server
from typer.testing import CliRunner

import sapwood
from sapwood.cli.main import app as cli
from sapwood.commands.export import export
from sapwood.config.schema import Config
from sapwood.net.addresses import listen
from sapwood.runs.saved_model import SavedModel

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture(autouse=True)
def tiny_default_model(folder_of, tmp_path, monkeypatch):
    """A folder with the default model's name is taken before the hub is asked."""
    shutil.copytree(folder_of("llama"), tmp_path / tiny.REAL_MODEL)
    monkeypatch.chdir(tmp_path)


def test_the_readmes_dataframe_and_reward_train():
    Path("tickets.csv").write_text("subject,body,urgent\n" + "".join(f"Down,Rack {i},yes\n" for i in range(8)))
    exec(blocks("README.md")[0].replace('"iterations": 30', '"iterations": 1'), script := {"__name__": "__main__"})
    assert {episode["reward"] for episode in script["run"].rollouts.read(1, "train")} == {1, -2}


@pytest.mark.slow
def test_the_guides_agent_runs(folder_of):
    Path("my_agent.py").write_text(blocks("docs/guides/agents.md")[0])
    Path("questions.csv").write_text("question,answer\nBolts?,3\nScrews?,7\n")
    Path("agent.yaml").write_text(
        blocks("docs/guides/agents.md", "yaml")[0].replace("command: python my_agent.py   # or ", "")
    )
    keys = [f"model.name={folder_of('long')}", "loop={iterations: 1, batch_size: 1}", "sampling.max_new_tokens=4"]
    run = sapwood.train(sapwood.load_config("agent.yaml", [*keys, "env.max_failure_rate=1"]))
    assert [len(episode["calls"]) for episode in run.rollouts.read(1, "train")] == [1] * 8


def test_the_guides_reward_and_environment_work():
    reward, environment = blocks("docs/guides/tasks.md")
    Path("score.py").write_text(reward)
    Path("guess.py").write_text(environment)
    assert sapwood.get_reward("score.py:brief")("It is Paris", {"answer": "paris"}, limit=5)["reward"] == 0.5
    (line,) = sapwood.train({"env": {"name": "guess.py:Guess", "turns": 3}, "loop": {"iterations": 1}}).metrics()
    assert (line["episodes"], line["updates"]) == (64, 1)
    assert line["tokens_computed"] < line["tokens_total"] / 2


def test_an_own_reward_advantage_and_loss_in_one_file_run_from_a_config():
    Path("mine.py").write_text(blocks("docs/guides/algorithms.md")[0])
    Path("mine.yaml").write_text(blocks("docs/guides/algorithms.md", "yaml")[-1])
    run = sapwood.train(sapwood.load_config("mine.yaml", ["loop.iterations=1", "eval.every_steps=0"]))
    group = [episode for episode in run.rollouts.read(1, "train") if episode["group"] == 0]
    middle = statistics.median(episode["reward"] for episode in group)
    assert [episode["advantage"] for episode in group] == pytest.approx([e["reward"] - middle for e in group])
    assert (run.metrics()[0]["loss_capped"], run.metrics()[0]["updates"]) == (0, 1)


def test_each_recipe_in_the_table_of_algorithms_is_a_valid_config():
    table = (
        (ROOT / "docs/guides/algorithms.md")
        .read_text()
        .partition("## ")[0]
        .partition("|---|---|")[2]
        .partition("\n\n")[0]
    )
    recipes = [re.findall(r"`(\w+): (.*?)`", row) for row in table.splitlines()]
    loops = {
        sapwood.load_config({"env": "arithmetic"}, [f"loop.{k}={v}" for k, v in r]).loop.model_dump_json()
        for r in recipes
    }
    assert len(loops) == 8


def test_the_python_page_runs():
    results = {}
    for block in blocks("docs/reference/python.md"):
        exec(block, results)
    assert (len(results["run"].metrics()), results["trainer"].version, len(list(Path("runs").iterdir()))) == (3, 1, 2)


def test_the_references_are_what_make_docs_writes():
    assert [path.name for path, text in reference.pages().items() if path.read_text() != text] == []


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings], (
                page.name,
                anchor,
            )


def test_every_command_in_the_docs_has_real_flags_keys_and_configs():
    commands, keys = dict(reference.commands()), set(Config.key_paths())
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    for line in (line for line in lines if line.startswith("sapwood ")):
        words = shlex.split(line, comments=True)
        name = next(name for name in commands if line.startswith(name))
        flags = {flag for parameter in reference.parameters(commands[name]) for flag in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= flags, line
        assert {word.partition("=")[0] for word in words if "=" in word and not word.startswith("env.")} <= keys, line
        assert all((ROOT / word).exists() for word in words if word.startswith("configs/")), line


def test_the_readme_runs_from_a_table_to_a_served_model(monkeypatch):
    Path("triage.yaml").write_text(blocks("README.md", "yaml")[0].replace("iterations: 30", "iterations: 1"))
    Path("tickets.csv").write_text("subject,body,urgent\n" + "".join(f"Down,Rack {i},yes\n" for i in range(8)))
    Path("new.csv").write_text("subject,body\nSlow,The site\n")
    lines = [x for block in blocks("README.md", "sh") for x in block.splitlines() if re.match("sapwood .*triage", x)]
    *commands, serving = (line.replace("iterations=60", "iterations=2") for line in lines)
    for line in commands:
        result = CliRunner().invoke(cli, shlex.split(line, comments=True)[1:], input="Hello\n")
        assert result.exit_code == 0, (line, result.exception)
    assert re.fullmatch(
        r"subject,body,prediction,probability\nSlow,The site,(yes|no),0\.\d+\n",
        Path("labelled.csv").read_text("utf-8-sig"),
    )
    monkeypatch.setenv("SAPWOOD_API_KEY", "a-key-for-the-readme")
    with server([*SAPWOOD, *shlex.split(serving, comments=True)[1:], "--port", 0]) as served:
        example = blocks("docs/guides/inference.md")[0].replace("http://127.0.0.1:8000", served.url)
        exec(re.sub(r"rl:job_\w+", "triage-model", example).replace("tml-...", "a-key-for-the-readme"), used := {})
        reply = used["client"].messages.create(model="triage-model", messages=used["hello"], max_tokens=8)
        assert reply.content[0].text in ("yes", "no")


@pytest.mark.parametrize(
    "page", ["guides/warm-start", "guides/distillation", "start/coming-from", "guides/cluster", "guides/robots"]
)
def test_the_other_configs_load(page):
    Path("tickets.csv").write_text("subject,body,urgent\na,b,yes\nc,d,no\n")
    Path("score.py").write_text("def reward(completion, row): ...")
    Path("base.yaml").write_text("env: arithmetic")
    Path("own.yaml").write_text("extends: base.yaml\n" + blocks(f"docs/{page}.md", "yaml")[0])
    assert sapwood.load_config("own.yaml").loop != sapwood.LoopConfig()


def test_the_robots_page_serves_what_its_config_trains(monkeypatch):
    monkeypatch.setenv("SAPWOOD_ROBOT_KEY", "a-key-for-a-robot")
    with listen("127.0.0.1", 0) as free:
        port = free.getsockname()[1]
    source, config = (
        blocks("docs/guides/robots.md", kind)[0].replace("8115", str(port)) for kind in ("python", "yaml")
    )
    Path("robot.yaml").write_text(config)
    with subprocess.Popen([sys.executable, "-u", "-c", source], stdout=subprocess.PIPE) as robot:
        try:
            robot.stdout.readline()
            short = ["loop.iterations=1", "control.horizon=4", "eval.every_steps=0"]
            assert sapwood.train(sapwood.load_config("robot.yaml", short)).metrics()[0]["env_steps"] == 4
        finally:
            robot.terminate()


def test_the_task_app_page_trains_with_no_service():
    Path("compare.py").write_text(blocks("docs/guides/task-apps.md")[0])
    Path(".env").write_text("ENVIRONMENT_API_KEY=from-a-dot-env-file\n")
    unset = {name: value for name, value in os.environ.items() if name != "ENVIRONMENT_API_KEY"}
    with server([*SAPWOOD, "task-app", "compare.py", "--port", 0], env=unset) as app:
        config = {"env": {"name": "task_app", "url": app.url}, "loop": {"iterations": 1}, "eval": {"max_tasks": 4}}
        with pytest.raises(sapwood.InputError, match="No key was sent"):
            sapwood.train(config)
        (line,) = sapwood.train(sapwood.load_config(config, ["env.api_key=from-a-dot-env-file"])).metrics()
    assert (line["episodes"], line["updates"], line["num_steps"]) == (64, 1, 1)


def test_every_task_app_option_is_documented():
    table = (ROOT / "docs/guides/task-apps.md").read_text().partition("## Options")[2].partition("## ")[0]
    documented = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE)))
    assert set(documented) == set(sapwood.load_config({"env": "task_app"}).env.options)


@pytest.mark.skipif(not shutil.which("node"), reason="node is not installed")
def test_the_node_app_trains(monkeypatch):
    monkeypatch.setenv("ENVIRONMENT_API_KEY", "a-key-for-node")
    with server(["node", ROOT / "examples/node/app.mjs", 0]) as app:
        config = {"env": {"name": "task_app", "url": app.url}, "loop": {"iterations": 2, "batch_size": 4}}
        run = sapwood.train(config)
    assert [(line["episodes"], line["updates"]) for line in run.metrics()] == [(32, 1)] * 2
    assert run.evaluations()[-1]["episodes"] == 40


def test_the_guide_to_an_own_task_plays_and_trains(folder_of, capsys):
    environment, script = blocks("docs/start/own-task.md")
    exec(environment + script, {})
    assert capsys.readouterr().out == "0.6875\n"
    Path("orders.py").write_text(environment)
    config = {"env": "orders.py:Orders", "model": {"name": folder_of("long")}, "eval": {"every_steps": 0}}
    (line,) = sapwood.train(config | {"loop": {"iterations": 1, "batch_size": 2}}).metrics()
    assert (line["episodes"], line["updates"]) == (16, 1)


def test_the_control_pages_own_policy_trains_and_exports():
    Path("linear.py").write_text(blocks("docs/guides/control.md")[0])
    config = {"env": {"name": "gymnasium", "id": "Pendulum-v1"}, "policy": {"name": "linear.py:Linear", "std": 0.3}}
    run = sapwood.train(config | {"loop": {"advantage": "grpo", "iterations": 1, "batch_size": 1, "epochs": 1}})
    assert run.metrics()[0]["updates"] == 32
    export(SavedModel.find(run.folder), Path("out"), merge=False)
    assert torch.export.load("out/policy.pt2").module()(torch.full((1, 3), 1e4)).abs().tolist() == [[2]]


@pytest.mark.slow
def test_the_cluster_pages_own_workers_run():
    Path("own.py").write_text(blocks("docs/guides/cluster.md")[0])
    assert subprocess.check_output([sys.executable, "own.py"], text=True, timeout=120) == "[0, 1]\n"


def test_the_wrapped_outside_policy_starts_from_its_weights_and_trains_them():
    Path("wrapped.py").write_text(blocks("docs/guides/embodied.md")[0])
    Path("wrapped.yaml").write_text(blocks("docs/guides/embodied.md", "yaml")[0])
    save_file({"body.weight": torch.ones(2, 3), "body.bias": torch.zeros(2)}, "outside.safetensors")
    run = sapwood.train(
        sapwood.load_config("wrapped.yaml", ["loop.iterations=1", "loop.batch_size=1", "loop.epochs=1"])
    )
    assert run.metrics()[0]["logprob_gap"] < 1e-4
    moved = load_file(SavedModel.find(run.folder).checkpoint / "policy.safetensors")["outside.body.weight"] - 1
    assert 0 < moved.abs().max() < 0.05


def test_the_images_pages_config_trains(folder_of):
    Path("parts.yaml").write_text(blocks("docs/guides/images.md", "yaml")[0])
    Path("parts.csv").write_text("photo,answer\n" + "".join(f"{number}.jpg,yes\n" for number in range(4)))
    for number in range(4):
        PIL.Image.fromarray(tiny.picture(number)).save(f"{number}.jpg")
    small = [f"model.name={folder_of('llava')}", "model.image_size=null", "loop.iterations=1", "loop.batch_size=2"]
    run = sapwood.train(sapwood.load_config("parts.yaml", small))
    assert (run.metrics()[0]["episodes"], run.evaluations()[0]["episodes"]) == (16, 1)
