"""What a submitted job may ask for, and what it may take once it runs."""

import asyncio
import base64
import gzip
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, get_args, get_origin

import psutil
import pytest
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from servers import KEY, is_gone, service, wait_for

from sapwood import InProcessTaskApp, InputError, RLJob, load_config
from sapwood.config.base import Section
from sapwood.config.choice import Choice
from sapwood.config.options import schema_of_options
from sapwood.config.permissions import Permissions
from sapwood.config.schema import Config
from sapwood.runs.account import Account
from sapwood.runs.run_folder import Run
from sapwood.runs.status import Status
from sapwood.runs.stored import write_record
from sapwood.service import data_check, job_process, runner
from sapwood.service.job_folder import JobFolder
from sapwood.service.job_process import JobLimits, JobProcess
from sapwood.service.job_sizes import LIMITS, PRODUCTS, check_sizes, parse_limits
from sapwood.service.store import Job, Store
from sapwood.service.submission import Submission, accept
from sapwood.text.envs import app_client

NOT_SIZES = {
    "it takes only time, which --max-job-hours limits": (
        "loop.iterations loop.epochs env.retries control.max_episode_steps control.world_model.updates "
        "cluster.max_restarts warm_start.steps"
    ),
    "it is a position or a number": (
        "seed loop.warmup_steps eval.every_steps checkpoint.every_steps log.every_steps sampling.stop_token_ids "
        "control.world_model.every_steps env.reward.scale warm_start.warmup_steps"
    ),
    "it can only lessen what something else sizes": (
        "model.max_seq_length sampling.max_new_tokens sampling.thinking_budget sampling.top_k loop.num_substeps "
        "checkpoint.keep_last env.kept_state env.reward.memory_mb control.world_model.max_transitions"
    ),
}


def unbounded_integers(annotation, key, constraints=(), within=()):
    """The dotted keys that take an integer with no upper bound, in sections and in built-in entries' options."""
    if get_origin(annotation) is Annotated:
        inner, *extras = get_args(annotation)
        constraints = [*constraints, *(each for extra in extras for each in getattr(extra, "metadata", [extra]))]
        yield from unbounded_integers(inner, key, constraints, within)
    elif annotation is int:
        if not any(getattr(each, bound, None) is not None for each in constraints for bound in ("le", "lt")):
            yield key
    elif not (isinstance(annotation, type) and get_origin(annotation) is None and issubclass(annotation, Section)):
        for argument in get_args(annotation):
            yield from unbounded_integers(argument, key, constraints, within)
    elif not issubclass(annotation, Choice):
        for name, field in annotation.model_fields.items():
            path = f"{key}.{field.alias or name}".lstrip(".")
            yield from unbounded_integers(field.annotation, path, field.metadata, within)
    elif (registry := annotation.registry) not in within:
        for name in registry.builtins:
            options = schema_of_options(registry.get(name), len(annotation.arguments))
            yield from unbounded_integers(options, key, (), (*within, registry))


def test_every_integer_in_the_schema_has_a_limit_or_a_reason_to_have_none():
    keys, excused = set(unbounded_integers(Config, "")), set(" ".join(NOT_SIZES.values()).split())
    assert not keys - excused - LIMITS.keys(), "give these a limit in service/job_sizes.py, or a reason above"
    assert LIMITS.keys() - PRODUCTS.keys() - keys == {"model.kv_cache_gb"}


SUMS, POLE = {"env": "arithmetic"}, {"env": {"name": "gymnasium", "id": "CartPole-v1"}}
PARTS = [{"name": "exact_match", "label": str(number)} for number in range(9)]


@pytest.mark.parametrize(
    ("base", "changes", "name", "said"),
    [
        (SUMS, {"model.lora_rank": 5000}, "model.lora_rank", "is 5,000, and this service's limit is 4,096"),
        (SUMS, {"env.count": 10**12}, "env.count", "env.count is 1,000,000,000,000"),
        (SUMS, {"loop.batch_size": 4096, "loop.group_size": 4096}, "step_episodes", "batch_size times loop.group_size"),
        (SUMS, {"eval": {"max_tasks": 9000, "samples": 9000, "temperature": 1}}, "eval_episodes", "81,000,000"),
        (SUMS, {"env.reward": PARTS, "scoring.workers": 500}, "reward_processes", "number of rewards is 4,500"),
        (POLE, {"env.pixels": 50_000}, "env.pixels", "50,000"),
        (POLE, {"policy.hidden": [4096] * 9}, "policy.hidden", "36,864"),
        (POLE, {"control.world_model.members": 999}, "control.world_model.members", "999"),
        (POLE, {"loop.batch_size": 10**4, "control.horizon": 10**4}, "step_decisions", "100,000,000"),
    ],
)
def test_a_size_is_refused_with_the_flag_that_raises_its_limit(base, changes, name, said):
    config = load_config(base, [f"{key}={json.dumps(value)}" for key, value in changes.items()])
    with pytest.raises(InputError, match=rf"{said}.*--max-job-size {name}=N"):
        check_sizes(config, {})
    check_sizes(config, parse_limits([f"{name}={10**12}"]))


def test_large_real_jobs_pass_and_a_scripts_own_job_has_no_limits(tmp_path):
    large = ["loop.batch_size=1024", "loop.group_size=64", "model.lora_rank=512", "sampling.max_new_tokens=131072"]
    check_sizes(load_config(SUMS, [*large, "scoring.workers=256", "eval.max_tasks=1000000"]), {})
    check_sizes(load_config(POLE, ["loop.batch_size=65536", "env.workers=256", "policy.hidden=[4096,4096,4096]"]), {})
    huge = Submission(config=SUMS | {"scoring": {"workers": 10**7}})
    assert accept(huge, tmp_path, None, 0).scoring.workers == 10**7
    with pytest.raises(InputError, match=r"scoring\.workers is 10,000,000"):
        accept(huge, tmp_path, Permissions(["some/model"]), 0)


@pytest.mark.parametrize(
    ("flag", "said"), [("loop.groupsize=4", "Did you mean loop.group_size"), ("env.size", "whole")]
)
def test_a_wrong_limit_is_refused(flag, said):
    with pytest.raises(InputError, match=said):
        parse_limits([flag])


def submit(folder, name, content, **env):
    data = {"name": name, "base64": base64.b64encode(content).decode()}
    submission = Submission(config={"env": {"name": "dataset"} | env}, data=data)
    return accept(submission, folder, Permissions(["some/model"]), 10**6)


def test_an_upload_that_lacks_a_column_in_any_row_is_refused_under_its_own_name(tmp_path):
    rows = b'{"city": "Oslo", "answer": "north"}\n{"town": "Rome", "answer": "south"}\n'
    with pytest.raises(InputError, match=r"^places\.jsonl, line 2: .*city"):
        submit(tmp_path, "places.jsonl", rows, prompt="Where is {city}?")


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_SECONDS"])
def test_data_that_is_too_large_to_check_is_left_to_the_job_and_no_process_remains(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(data_check, limit, 0.001)
    before = psutil.Process().children()
    submit(tmp_path, "rows.csv", b"a,b\n1,2\n", prompt="{c}")
    assert psutil.Process().children() == before


@pytest.mark.slow
def test_a_compressed_upload_is_checked(tmp_path):
    content = gzip.compress(b"prompt,answer\n" + b"".join(b"q%d,a\n" % number for number in range(9)))
    assert submit(tmp_path, "my.rows.CSV.gz", content).env.options["path"].endswith("data.csv.gz")
    with pytest.raises(InputError, match="nope"):
        submit(tmp_path, "rows.csv.gz", content, prompt="{nope}")


def test_a_task_app_whose_reply_never_ends_is_refused(tmp_path, monkeypatch):
    async def drip():
        while True:
            yield await asyncio.sleep(0.01, " ")

    app = FastAPI()
    app.get("/health")(lambda: StreamingResponse(drip()))
    monkeypatch.setattr(app_client, "CHECK_SECONDS", 0.5)
    with InProcessTaskApp(app) as running, pytest.raises(InputError, match=r"has not .* /health"):
        accept(Submission(config={"env": {"name": "task_app", "url": running.url}}), tmp_path, None, 0)


def test_a_secret_that_native_code_prints_is_masked_at_any_offset_and_then_on_disk(tmp_path):
    folder, masked = JobFolder(tmp_path, "job_1"), b"sent ************\nagain ************"
    folder.write(load_config({"env": {"name": "task_app", "api_key": "hunter2-4711"}}), ())
    folder.log_path.write_bytes(b"sent hunter2-4711\nagain hunter2-4711")
    assert b"".join(folder.read_log(offset, 5) for offset in range(0, 50, 5)) == masked
    folder.mask_log()
    assert folder.log_path.read_bytes() == masked


FILL, REPORT = "import os, time; data = b'x' * 60_000_000", r"os.write(1, b'%d\n' % os.getpid()); time.sleep(100)"
HOG, FORKS = f"{FILL}; {REPORT}", f"{FILL}; os.fork(); os.fork(); {REPORT}"


def started(code, count, limits):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen([sys.executable, "-c", code], **pipes, start_new_session=True)
    with process.stdout:
        return JobProcess(process, limits), [psutil.Process(int(process.stdout.readline())) for _ in range(count)]


def test_memory_is_that_of_all_a_jobs_processes_and_all_are_killed():
    start = f"subprocess.Popen([sys.executable, '-c', {HOG!r}], start_new_session=True)"
    job, hogs = started(f"import subprocess, sys; {start}; {start}.wait()", 2, JobLimits(memory_gb=0.1))
    job.enforce_limits()
    assert "limit is 0.1 GB (--max-job-memory-gb)" in job.exceeded
    wait_for(lambda: job.poll() and all(map(is_gone, hogs)))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which pages are shared")
def test_pages_that_forks_share_count_once():
    job, _ = started(FORKS, 4, JobLimits(memory_gb=0.15))
    job.enforce_limits()
    assert job.exceeded is None
    job.stop(0)
    wait_for(job.poll)


def test_a_job_that_ignores_its_time_limit_is_killed_after_its_grace(monkeypatch):
    monkeypatch.setattr(job_process, "LIMIT_GRACE_SECONDS", 0.1)
    job, _ = started(f"import signal; signal.signal(15, signal.SIG_IGN); {HOG}", 1, JobLimits(hours=1e-12))
    job.enforce_limits()
    assert wait_for(job.poll) == -9 and "--max-job-hours" in job.exceeded


def test_a_job_ends_as_its_run_did_and_never_as_an_earlier_process_left_it(tmp_path, monkeypatch):
    store, run = Store(tmp_path / "jobs.db"), Run(tmp_path / "run")

    def start(arguments, environment, output, keep_open):
        run.folder.mkdir(exist_ok=True)
        if recorded:
            write_record(run.status_path, recorded)
        command = ["sh", "-c", f"echo 'error: from the log'; exit {code}"]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, start_new_session=True)

    monkeypatch.setattr(runner, "start_sapwood", start)
    JobFolder(tmp_path, "job_1").write(load_config(SUMS), ())
    store.add(Job("job_1", 0.0, "me", "run", "model", 3, 4, None, "digest", trusted=True))
    jobs = runner.Runner(SimpleNamespace(data_dir=tmp_path, workers=1, permissions=None), store, "me", lambda: None)
    for recorded, code, said in [  # noqa: B007 (`start` reads them)
        (Status("failed", "the reward raised"), 1, "failed: the reward raised"),
        (None, 1, "failed: from the log"),
        (Status("running"), 0, "failed: its process exited before the run finished"),
        (Status("finished"), 0, "succeeded"),
    ]:
        store.change("job_1", "queued", status="queued", error=None)
        wait_for(lambda: jobs.tick() or store.get("job_1").status in ("failed", "succeeded"))
        assert f"{store.get('job_1').status}: {store.get('job_1').error}".startswith(said)


@pytest.mark.slow
def test_a_job_over_its_time_is_saved_and_resumes_and_each_failure_has_its_own_cause(folder_of, tmp_path):
    config = {
        "env": {"name": "dataset", "path": str(tmp_path / "rows.csv"), "choices": ["yes", "no"]},
        "loop": {"iterations": 10**6, "batch_size": 1, "advantage": "raw", "learning_rate": 1e-7},
        "eval": {"every_steps": 0},
        "checkpoint": {"every_steps": 0},
    }
    (tmp_path / "rows.csv").write_text("prompt,answer\nA?,yes\nB?,no\nC?,no\n")
    flags = [tmp_path / "service", "--model", folder_of("llama")]
    with service(*flags, "--max-job-hours", 30 / 3600) as served:
        job = RLJob.from_config(config, served.url, KEY)
        job.submit()
        stopped = job.poll_until_complete(interval=0.5)
    run = Run(stopped["run_folder"])
    assert stopped["status"] == "failed" and stopped["error"] == Account.of(run).error
    assert f"(--max-job-hours). Step {stopped['step']} is saved" in stopped["error"]

    with service(*flags) as served:
        job = RLJob.from_job_id(job.job_id, served.url, KEY)
        job.resume()
        wait_for(lambda: job.get_status()["step"] > stopped["step"])
        job.cancel()
        assert f"from step {stopped['step']}" in [event["message"] for event in job.get_events()]
        Path(run.folder.parent, "data.csv").write_text("prompt,answer\nD?,yes\nE?,no\n")
        job.resume()
        assert "have changed since this run began" in job.poll_until_complete(interval=0.5)["error"]
