"""The job service, as real processes that get killed."""

import base64
import json
import os
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import psutil
import pytest
from servers import KEY, SAPWOOD, MockApp, is_gone, service, wait_for

import sapwood
from sapwood import InputError, RLJob
from sapwood.config.interpolation import escaped
from sapwood.config.saving import config_to_yaml
from sapwood.service import store
from sapwood.service.submission import check_app
from sapwood.text.envs.task_app import TaskAppEnv

JOBS = "/api/rl/jobs"
OPERATORS_KEY = "the-operators-own-key"


@pytest.fixture(scope="module")
def served(folder_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    flags = ["--model", folder_of("llama"), "--max-upload-mb", 0.01, "--max-queued-jobs", 1, "--allow-env", "LEVEL"]
    with service(folder, *flags, ENVIRONMENT_API_KEY=OPERATORS_KEY, LEVEL="7") as process:
        process.folder = folder
        yield process


@pytest.fixture
def config(config_of, tmp_path):
    (tmp_path / "config.yaml").write_text(config_to_yaml(config_of()))
    return tmp_path / "config.yaml"


def cli(*arguments):
    environment = os.environ | {"SAPWOOD_API_KEY": KEY}
    return subprocess.run([*SAPWOOD, *map(str, arguments)], capture_output=True, text=True, env=environment)


def job_process(served):
    (child,) = wait_for(psutil.Process(served.pid).children)
    return child


def test_the_command_line_uploads_trains_and_serves_each_checkpoint(served, config, tmp_path):
    changes = ["checkpoint.every_steps=2", "loop.learning_rate=1e-2"]
    result = cli("train", config, *changes, "--server", served.url, "--poll")
    assert result.returncode == 0, result.stderr
    job_id = result.stdout.split()[0]
    job = RLJob.from_job_id(job_id, served.url, KEY)
    status, local = job.get_status(), sapwood.train(sapwood.load_config(config, changes))
    assert [line["loss"] for line in job.get_metrics()["steps"]] == [line["loss"] for line in local.metrics()]
    assert status["progress"]["current_rollout"] == status["progress"]["total_rollouts"] == 36
    assert [event["type"] for event in job.get_events() if event["type"] != "checkpoint"] == [
        "queued",
        "started",
        "succeeded",
    ]
    assert status["model_id"] in result.stdout and job_id in cli("jobs", "list", "--server", served.url).stdout
    assert json.loads(cli("jobs", "show", job_id, "--server", served.url).stdout) == status
    assert "step 3/3" in cli("jobs", "logs", job_id, "--server", served.url).stdout

    def logprob(model):
        body = {"model": model, "prompt": "Question", "max_tokens": 1, "temperature": 0, "logprobs": 0}
        return served.client.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]["token_logprobs"][0]

    second, last = status["checkpoints"]
    assert logprob(status["model_id"]) == logprob(last["model_id"]) == logprob(last["path"])
    assert len({logprob(status["model"]), logprob(second["model_id"]), logprob(last["model_id"])}) == 3
    assert status["model_id"] in [model["id"] for model in served.client.get("/v1/models").json()["data"]]


@pytest.mark.slow
def test_a_task_apps_job_gets_its_submitters_key_and_never_the_operators(served, monkeypatch):
    synth = {"algorithm": {"variety": "grpo"}, "hyperparameters": {"n_rollouts": 8, "batch_size": 2}}
    with MockApp() as app:
        keyless = served.client.post(JOBS, json={"config": synth | {"task_app": {"url": app.url}}}).json()["job_id"]
        assert RLJob.from_job_id(keyless, served.url, KEY).poll_until_complete(interval=0.1)["status"] == "succeeded"
        assert set(app.keys) == {None}
    monkeypatch.setenv("ENVIRONMENT_API_KEY", "the-submitters-key")
    with MockApp(lambda body: (422, "no template"), key="the-submitters-key") as app:
        job = RLJob.from_config(synth, served.url, KEY, task_app_url=app.url)
        job.submit()
        result = job.poll_until_complete(interval=0.1)
    assert result["status"] == "failed" and "no template" in result["error"] and job.get_metrics()["steps"] == []
    files = [path for path in served.folder.rglob("*") if path.is_file() and b"submitters" in path.read_bytes()]
    assert [(path.name, path.stat().st_mode & 0o777) for path in files] == [("secrets.json", 0o600)]

    with MockApp(health=503) as ill, pytest.raises(InputError, match="503"):
        job.resume(ill.url, "a-third-key")
    assert b"submitters" in files[0].read_bytes()
    with MockApp(key="a-third-key") as moved:
        job.resume(moved.url, "a-third-key")
        assert job.poll_until_complete(interval=0.1)["status"] == "succeeded"
    assert not any(b"third-key" in path.read_bytes() for path in served.folder.rglob("*") if path.is_file())
    with pytest.raises(InputError, match="can't be reached"):
        RLJob.from_config(synth, served.url, KEY, task_app_url=app.url).submit()


@pytest.mark.slow
def test_a_job_that_is_told_to_stop_resumes_with_its_secrets_and_its_text_as_they_were(served):
    text = "a-secret\\${oc.env:HOME}"
    env = {"name": "task_app", "api_key": "a-secret\\", "env_config": {"note": escaped(text), "vendor.api_key": "k"}}
    with MockApp(key="a-secret\\") as app:
        config = {
            "env": env | {"url": app.url},
            "loop": {"iterations": 12, "batch_size": 1},
            "eval": {"every_steps": 0},
        }
        job = RLJob.from_config(config, served.url, KEY)
        job.submit()
        wait_for(lambda: job.get_status()["step"])
        job_process(served).terminate()
        assert job.poll_until_complete(interval=0.1)["status"] == "succeeded"
    assert "resumed" in [event["type"] for event in job.get_events()]
    assert all(b["env"]["config"] == {"note": text, "vendor.api_key": "k", "split": "train"} for b in app.bodies)


def test_a_scripts_job_cannot_be_resumed_through_the_service(served):
    job = store.Job("job_1", 0.0, "script-1", "run", "model", 3, 4, None, "digest", trusted=True)
    store.Store(served.folder / "jobs.db").add(job)
    assert served.client.get(f"{JOBS}/job_1").json()["status"] == "interrupted"
    assert served.client.post(f"{JOBS}/job_1/resume").status_code == 403


ROWS = {"name": "math_tasks", "tasks": [{"prompt": "1 + 1", "answer": "2"}]}
JUDGE = {"name": "judge", "model": "m", "rubric": "r"}


@pytest.mark.parametrize(
    ("keys", "flag"),
    [
        ({"env": "{canary}:Env"}, "--allow-code"),
        ({"env": ROWS | {"reward": ["exact_match", {"name": "{canary}:reward"}]}}, "--allow-code"),
        ({"loop": {"loss": "os:system"}}, "--allow-code"),
        ({"eval": {"inspect": "{canary}"}}, "--allow-code"),
        ({"env": {"name": "dataset", "path": "{canary}"}}, "--allow-files"),
        ({"env": {"name": "supervised", "path": "hf://owner/private"}}, "--allow-files"),
        ({"extends": "{canary}"}, "--allow-files"),
        ({"output_dir": "{canary}.run"}, "--allow-files"),
        ({"model": {"init_from": "{canary}"}}, "--allow-files"),
        ({"log": {"wandb_project": "theirs"}}, "--allow-files"),
        ({"seed": "${oc.env:ENVIRONMENT_API_KEY}"}, "--allow-env ENVIRONMENT_API_KEY"),
        ({"sampling": {"stop": ["oc.env", "\\\\${${sampling.stop.0}:HOME}"]}}, "--allow-env"),
        ({"model": {"name": "other/model"}}, "--model"),
        ({"env": ROWS | {"reward": {"name": "reward_model", "model": "other/model"}}}, "--model"),
        ({"env": {"name": "task_app", "url": "http://app.invalid"}}, "--allow-host app.invalid"),
        ({"env": {"name": "task_app", "url": "http://localhost@app.invalid"}}, "--allow-host app.invalid"),
        ({"env": {"name": "task_app", "url": "{app}", "listen_host": "0.0.0.0"}}, "--allow-host 0.0.0.0"),
        ({"env": ROWS | {"reward": JUDGE | {"url": "http://judge.invalid"}}}, "--allow-host judge.invalid"),
    ],
)
def test_a_submitted_config_reaches_nothing_that_the_operator_has_not_allowed(served, tmp_path, keys, flag):
    canary = tmp_path / "canary.py"
    canary.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    before = sorted((served.folder / "jobs").glob("*"))
    with MockApp() as app:
        text = json.dumps({"env": "arithmetic"} | keys).replace("{canary}", str(canary)).replace("{app}", app.url)
        response = served.client.post(JOBS, json={"config": json.loads(text)})
    assert response.status_code == 400 and flag in response.text and OPERATORS_KEY not in response.text
    assert not (tmp_path / "ran").exists() and sorted((served.folder / "jobs").glob("*")) == before


@pytest.mark.parametrize(
    ("name", "size", "status"), [("a.csv", 11_000, 413), ("a.csv", 2_000_000, 413), ("a.py", 9, 400)]
)
def test_an_upload_is_limited_in_size_and_kind(served, name, size, status):
    data = {"name": name, "base64": base64.b64encode(b"x" * size).decode()}
    assert served.client.post(JOBS, json={"config": {"env": "dataset"}, "data": data}).status_code == status


def test_every_route_but_health_needs_the_key(served):
    paths = served.client.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path]] + [("get", "/docs"), ("get", "/openapi.json")]
    for headers in ({}, {"Authorization": f"Bearer {KEY[:-1]}"}, {"Authorization": b"Bearer \xff"}):
        for method, path in routes:
            status = httpx.request(method, served.url + path, headers=headers).status_code
            assert status == (200 if path == "/health" else 401)
    assert [httpx.get(served.url + path, auth=("", KEY)).status_code for path in ("/docs", JOBS)] == [200, 401]


@pytest.mark.slow
def test_a_generated_key_is_private_and_lasts(tmp_path):
    keys = []
    for _ in range(2):
        with service(tmp_path / "data", SAPWOOD_API_KEY="") as served:
            keys.append((tmp_path / "data/api_key").read_text().strip())
            with pytest.raises(InputError, match="no job 'x'"):
                RLJob.from_job_id("x", served.url).get_status()  # it finds the key by itself
            assert "another service" in cli("serve", "--port", 0).stderr
    assert keys[0] == keys[1] and keys[0].startswith("tml-") and len(keys[0]) > 40
    assert (tmp_path / "data/api_key").stat().st_mode & 0o777 == 0o600


def test_submitting_is_idempotent_the_queue_is_bounded_and_cancel_leaves_no_process(served):
    config = {"env": {"name": "arithmetic"}, "loop": {"iterations": 10_000, "batch_size": 1}, "seed": "${oc.env:LEVEL}"}
    config |= {"sampling": {"max_new_tokens": 2}, "eval": {"every_steps": 0}}

    def submit(key, **changes):
        return served.client.post(JOBS, json={"config": config | changes}, headers={"Idempotency-Key": key})

    with ThreadPoolExecutor(6) as pool:
        (first,) = {response.json()["job_id"] for response in pool.map(submit, ["one"] * 6)}
    second = submit("two").json()["job_id"]
    assert [submit("one", seed=1).status_code, submit("three").status_code, submit("two").status_code] == [
        409,
        429,
        200,
    ]
    assert served.client.post(f"{JOBS}/{second}/cancel").json()["status"] == "cancelled"

    job = RLJob.from_job_id(first, served.url, KEY)
    with pytest.raises(TimeoutError):
        job.poll_until_complete(timeout=0.1)
    wait_for(lambda: job.get_status()["step"])
    family = psutil.Process(served.pid).children(recursive=True)
    assert "ENVIRONMENT_API_KEY" not in family[0].environ() and "SAPWOOD_API_KEY" not in family[0].environ()
    assert cli("jobs", "cancel", first, "--server", served.url).stdout == f"{first} cancelled\n"
    assert all(map(is_gone, family)) and job.get_status()["checkpoints"]


@pytest.mark.slow
def test_after_sigkill_no_job_is_lost_or_run_twice_and_the_weights_are_the_same(config, folder_of, tmp_path):
    victims = ["both", "job", "both", "service"]
    changes = [f"loop.iterations={30 * len(victims)}", "checkpoint.every_steps=3", "loop.beta_kl=0.1"]
    flags, ids = [tmp_path / "service", "--model", folder_of("llama")], []
    for number, victim in enumerate([*victims, None]):
        with service(*flags) as served:
            for overrides in () if ids else (changes, ["loop.iterations=1"]):
                ids.append(RLJob.from_config(config, served.url, KEY, overrides=overrides).submit())
            job, waiting = (RLJob.from_job_id(job_id, served.url, KEY) for job_id in ids)
            if victim is None:
                results = [each.poll_until_complete(interval=0.1) for each in (job, waiting)]
                events = [[(e["type"], e["message"]) for e in each.get_events()] for each in (job, waiting)]
                steps = [line["step"] for line in job.get_metrics()["steps"]]
                assert len(served.client.get(JOBS).json()["jobs"]) == 2
                break
            wait_for(lambda job=job, goal=20 * number + 5: job.get_status()["step"] >= goal)
            child = job_process(served)
            for process in {"job": [child], "service": [served], "both": [served, child]}[victim]:
                process.kill()
            if victim == "job":  # the same service takes it up again
                wait_for(lambda job=job: job.get_events()[-1]["type"] == "resumed")
    assert [result["status"] for result in results] == ["succeeded"] * 2 and is_gone(child)
    assert steps == list(range(1, 30 * len(victims) + 1))
    assert [[kind for kind, _ in each].count("started") for each in events] == [1, 1]
    assert ("resumed", "from step 0") not in events[0]
    unbroken = sapwood.train(sapwood.load_config(config, changes)).checkpoints_folder / f"step_{steps[-1]:06d}"
    with open(results[0]["checkpoints"][-1]["path"] + "/adapter_model.safetensors", "rb") as weights:
        assert weights.read() == (unbroken / "adapter_model.safetensors").read_bytes()


def test_the_database_is_migrated_whole_or_not_at_all_and_a_newer_one_is_refused(tmp_path, monkeypatch):
    path, job = tmp_path / "jobs.db", store.Job("job_1", 0.0, "serve", "run", "model", 3, 4, None, "digest", False)
    store.Store(path).add(job)
    with monkeypatch.context() as later:
        later.setattr(store, "MIGRATIONS", (*store.MIGRATIONS, ("DELETE FROM jobs", "not SQL")))
        with pytest.raises(InputError, match="can't open"):
            store.Store(path)
        later.setattr(store, "MIGRATIONS", (*store.MIGRATIONS[:-1], ("CREATE TABLE more (x)",)))
        assert store.Store(path).get("job_1") == job
    with pytest.raises(InputError, match="newer Sapwood"):
        store.Store(path)
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA journal_mode").fetchone() == ("wal",)


def test_a_submissions_app_is_checked_without_listing_its_tasks(monkeypatch):
    monkeypatch.setattr(TaskAppEnv, "tasks", None)
    with MockApp() as app:
        check_app(sapwood.load_config({"env": {"name": "task_app", "url": app.url}}))
    assert app.keys
