"""Task apps written in Python, and jobs on the embedded service."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest
import tiny
from fastapi import FastAPI
from servers import is_gone, wait_for

from sapwood import InProcessTaskApp, InputError, RLJob, TaskApp, tool

ROOT = Path(__file__).parents[2]


def scripted_model(*replies):
    """An endpoint that makes the given (name, arguments) calls in turn. None is a reply with no call."""
    model, script = FastAPI(), iter(replies)
    model.asked = []

    @model.post("/v1/chat/completions")
    def complete(body: dict, cid: str):
        model.asked.append(body)
        made = next(script)
        calls = {"tool_calls": [{"id": "1", "function": {"name": made[0], "arguments": made[1]}}]} if made else {}
        return {"choices": [{"message": {"role": "assistant", "content": "", **calls}}]}

    return model


def rollout(app, model, seed=0):
    with InProcessTaskApp(app) as running, InProcessTaskApp(model) as endpoint:
        policy = {"config": {"inference_url": f"{endpoint.url}/v1?cid=1"}}
        return httpx.post(f"{running.url}/rollout", json={"run_id": "r", "env": {"seed": seed}, "policy": policy})


@pytest.fixture
def app():
    app = TaskApp(task_app_id="guess", description="Guess.")
    app.ran = []

    @app.task_generator
    def task(index):
        return {"messages": [{"role": "user", "content": "Go"}], "context": {"secret": index}} if index < 37 else None

    @tool(name="guess", description="Ends it.", parameters={"type": "object", "properties": {"n": {"type": "integer"}}})
    async def guess(n, context):
        app.ran.append(n)
        return {"reward": n == context["secret"], "distance": abs(n - context["secret"]), "note": "text"}

    @app.tool("hint")
    def hint(context, loud: bool = False):
        """Helps."""
        return {"secret": context["secret"]}

    app.add_tool(guess)
    return app


def test_results_go_back_to_the_model_until_one_has_a_reward(app):
    model = scripted_model(("hint", "{}"), ("guess", '{"n": 3, "context": {"secret": 0}}'))
    reply = rollout(app, model, seed=40).json()
    assert reply["metrics"] == {"mean_return": 1, "episode_returns": [1], "num_steps": 2, "details": {"distance": 0}}
    assert reply["run_id"] == "r" and len(reply["trajectories"][0]["steps"]) == 2
    assert model.asked[1]["messages"][-1] == {"role": "tool", "tool_call_id": "1", "content": '{"secret": 3}'}
    assert model.asked[0]["tools"] == [app.get_tool_spec("hint"), app.get_tool_spec("guess")]
    parameters = {"type": "object", "properties": {"loud": {"type": "boolean", "default": False}}}
    assert app.get_tool_spec("hint")["function"] == {"name": "hint", "description": "Helps.", "parameters": parameters}


def test_a_bad_call_runs_no_tool_and_the_model_is_told(app):
    bad = [("guess", '{"n": '), ("guess", "[1]"), ("gess", "{}"), ("guess", "{}"), ("guess", '{"n": "1"}'), None]
    model = scripted_model(*bad, None, None)
    assert rollout(app, model).json()["metrics"]["mean_return"] == 0 and app.ran == []
    told = [asked["messages"][-1]["content"] for asked in model.asked[1:7]]
    for text, expected in zip(told, ["bad arg", "object", "mean guess", "'n'", "integer", "not a whole"], strict=True):
        assert expected in text


def test_synths_name_for_the_task_apps_url_replaces_the_configs():
    config, url = {"task_app": {"url": "http://localhost:1"}, "algorithm": {"variety": "grpo"}}, "http://127.0.0.1:2"
    assert RLJob.from_config(config_path=config, task_url_override=url)._submission["config"]["env"]["url"] == url
    with pytest.raises(InputError, match="Give only one"):
        RLJob.from_config(config, task_url_override=url, task_app_url="http://localhost:3")


def test_shards_are_not_uploaded(tmp_path):
    for path in (tmp_path, tmp_path / "*.csv"):
        with pytest.raises(InputError, match="a job uploads one file"):
            RLJob.from_config({"env": {"name": "dataset", "path": str(path)}}, "http://127.0.0.1:1", "key")


def test_an_app_finds_its_size_and_checks_the_key(app, monkeypatch):
    with pytest.raises(InputError, match="needs a key"):
        app.run(host="0.0.0.0")
    monkeypatch.setenv("ENVIRONMENT_API_KEY", "right")

    async def ask():
        async with InProcessTaskApp(app) as running, httpx.AsyncClient(base_url=running.url) as client:
            keys = ({}, {"X-API-Key": "wrong"}, {"X-API-Key": "right"})
            return [await client.get(route, headers=key) for route in ("/health", "/task_info") for key in keys]

    replies = asyncio.run(ask())
    assert [reply.status_code for reply in replies] == [200, 401, 200, 401, 401, 200]
    assert replies[-1].json()["taskset"]["sizes"] == {"train": 37}


@pytest.mark.slow
def test_the_embedded_service_ends_with_its_script_and_a_later_script_goes_on(folder_of, tmp_path):
    shutil.copytree(folder_of("llama"), tmp_path / tiny.REAL_MODEL)
    (tmp_path / "triage.yaml").write_text(re.findall(r"```yaml\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[0])
    (tmp_path / "tickets.csv").write_text("subject,body,urgent\n" + "".join(f"Down,{i},yes\n" for i in range(8)))
    (tmp_path / "mine.py").write_text("def reward(completion, row):\n    return len(completion)")
    first = """
import os, time, sapwood
changes = {"env.reward": "mine:reward", "loop": {"iterations": 40, "batch_size": 1}, "output_dir": None}
job = sapwood.RLJob.from_config("triage.yaml", overrides=changes)
job.submit()
while not job.get_status()["step"]:
    time.sleep(0.02)
if not (worker := os.fork()):  # it outlives the script, and must not keep the service alive
    os.read(0, 1)
    os._exit(0)
print(job.job_id, worker, flush=True)
time.sleep(100)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", first], cwd=tmp_path, **pipes) as script:
        job_id, worker = script.stdout.readline().split()
        family = [child for child in psutil.Process(script.pid).children(recursive=True) if child.pid != int(worker)]
        script.kill()
        wait_for(lambda: all(map(is_gone, family)))

    second = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/service.md").read_text(), re.S)[0]
    second += f"""
import json, sys
earlier = RLJob.from_job_id({job_id!r})
before, after = earlier.get_status(), earlier.poll_until_complete(interval=0.1)
print(json.dumps([before["status"], after["step"], result["run_folder"], "torch" in sys.modules]))
"""
    result = subprocess.run([sys.executable, "-c", second], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1]) == ["interrupted", 40, str(tmp_path / "runs/triage"), False]
