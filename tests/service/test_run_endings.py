"""Runs that were stopped, crashed, were killed or were reconfigured: every view tells the same story of each."""

import csv
import json
import re
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import httpx
import pytest
from browser import CHROMIUM, chromium, plotted, strict_page
from playwright.sync_api import expect
from servers import SAPWOOD, server
from typer.testing import CliRunner

import sapwood
from sapwood.cli.main import app
from sapwood.cli.run_summary import print_account
from sapwood.runs.local_paths import PathShortener
from sapwood.runs.run_folder import Run
from sapwood.service.dashboard.html_page import write_report
from sapwood.service.dashboard.overview import Entry, overview, summary
from sapwood.service.job_queue import JobQueue
from sapwood.service.store import Job
from sapwood.system.files import write_table

ENV = """
import asyncio, pathlib, signal, sapwood

FAULT = pathlib.Path(__file__).with_name("fault")

class Quiz(sapwood.Env):
    holdout = 0.5

    def __init__(self, prompt: str):
        self.prompt = prompt

    def tasks(self):
        return [sapwood.Task(f"{self.prompt} {i}?", answer="n" * (1 + i % 2)) for i in range(12)]

    async def episode(self, task, policy, rng):
        fault = FAULT.read_text()
        if fault == "raise":
            FAULT.with_name("answer key.txt").read_text()
        if fault == "interrupt":
            FAULT.write_text("")
            signal.raise_signal(signal.SIGINT)
            await asyncio.sleep(60)
        reply = await policy.chat(task.messages, choices=["y", "n"])
        return (reply.text == "n") / len(task.answer) + policy.calls[0].version / 64
"""
KILL_AT_STEP_3 = """
import json, signal, sys, sapwood
sapwood.train(json.loads(sys.argv[1]), on_step=lambda line: line["step"] == 3 and signal.raise_signal(signal.SIGKILL))
"""
PROMPT = "Is /usr/bin/env number"
STORIES = {  # the state, the step, and the steps of the first and the latest comparable scores
    "stopped": ("stopped", "1 of 4", [0]),
    "stopped_at_the_end": ("stopped", "4 of 4", [0, 2]),
    "scored_later": ("stopped", "1 of 4", [0, 1]),
    "crashed": ("failed", "11 of 14", [0, 6]),
    "killed": ("ended unexpectedly", "3 of 4", [0, 2]),
    "reconfigured": ("finished", "8 of 8", [6, 8]),
}


@pytest.fixture(scope="module")
def runs(folder_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("my project")

    def config(name):
        (code := folder / f"code_of_{name}").mkdir()
        (code / "quiz.py").write_text(ENV)
        (code / "fault").write_text("")
        return {
            "output_dir": str(folder / name),
            "model": {"name": str(folder_of("llama")), "lora_rank": 4, "device": "cpu"},
            "env": {"name": f"{code}/quiz.py:Quiz", "prompt": PROMPT},
            "loop": {"iterations": 4, "batch_size": 4, "group_size": 4, "learning_rate": 0.01},
            "eval": {"every_steps": 2},
            "checkpoint": {"every_steps": 2},
        }

    def train_until(name, step, fault, ending, *overrides):
        flag = folder / f"code_of_{name}" / "fault"
        settings = sapwood.load_config(config(name), overrides)
        with pytest.raises(ending):
            sapwood.train(settings, on_step=lambda line: line["step"] == step and flag.write_text(fault))

    with subprocess.Popen([sys.executable, "-c", KILL_AT_STEP_3, json.dumps(config("killed"))]) as killed:
        train_until("stopped", 1, "interrupt", KeyboardInterrupt)
        train_until("stopped_at_the_end", 4, "interrupt", KeyboardInterrupt)
        train_until("crashed", 7, "raise", sapwood.SapwoodError, "loop.iterations=14", "eval.every_steps=6")
        shutil.copytree(folder / "stopped", folder / "scored_later")
        assert CliRunner().invoke(app, ["eval", str(folder / "scored_later")]).exit_code == 0
        sapwood.train(config("reconfigured"))
        sapwood.resume(folder / "reconfigured", ["env.prompt=Another", "loop.iterations=8"], allow_changed_tasks=True)
    assert killed.returncode == -signal.SIGKILL
    return folder


@pytest.fixture(scope="module")
def url(runs):
    with server([*SAPWOOD, "ui", runs, "--port", 0]) as process:
        yield process.url


@pytest.fixture(scope="module")
def browser(runs):
    if not CHROMIUM:
        pytest.skip("no Chromium")
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with strict_page(browser) as page:
        yield page


def logged_scores(folder):
    with (folder / "eval/inline_eval.csv").open() as file:
        return {int(row["global_step"]): float(row["reward_mean"]) for row in csv.DictReader(file)}


def job_status(folder, data_dir):
    jobs = JobQueue(SimpleNamespace(data_dir=data_dir, permissions=None))
    return jobs.describe(Job("job", 0.0, "serve", str(folder), "tiny", 4, 16, None, "", True))


@pytest.mark.parametrize("name", STORIES)
def test_the_terminal_dashboard_report_and_job_status_agree(page, url, runs, tmp_path, capsys, name):
    state, progress, steps = STORIES[name]
    print_account(Run(runs / name))
    terminal = capsys.readouterr().out
    lines = (line for line in terminal.splitlines() if line.startswith(("reward (", "gain (")))
    figures = re.findall(r"-?\d\.\d{3} \(\S+ to \S+\)", "\n".join(lines))  # the first, the latest and the gain
    assert re.findall(r"step (\d+)", re.search("^Held out.*", terminal, re.M)[0]) == list(map(str, steps))
    assert len(figures) == 2 * len(steps) - 1 and f"{state.capitalize()} at step {progress.split()[0]}" in terminal
    if name != "scored_later":
        means = [logged_scores(runs / name)[step] for step in steps]
        expected = [*means, means[-1] - means[0]][: len(figures)]
        assert [float(text.split()[0]) for text in figures] == pytest.approx(expected, abs=6e-4)

    result = job_status(runs / name, tmp_path)["result"]
    scores = [result[key] for key in ("first", "latest", "gain") if result[key]]
    assert (result["state"], [x["text"] for x in scores]) == (state, figures)
    assert [score["step"] for score in scores[: len(steps)]] == steps
    assert all(note in terminal for note in [result["headline"], *result["notes"]])

    for address in (f"{url}#/run?id={name}", write_report(runs / name).as_uri()):
        page.goto(address)
        expect(page.locator(".about .badge")).to_have_text(state)
        expect(page.locator("[data-fact=Step] dd")).to_have_text(progress)
        expect(page.locator(".facts .figure")).to_have_text(figures)
        expect(page.locator("[data-fact$='eld out'] dt")).to_contain_text([f"at step {step}" for step in steps])
        expect(page.locator(".note")).to_have_text([note.replace("`", "") for note in result["notes"]])
        expect(page.locator(".ending b")).to_have_text([result["headline"]] * (state != "finished"))
        expect(page.locator(".outdated")).to_have_count(int(steps[-1] < int(progress.split()[0])))
        if state in ("failed", "ended unexpectedly"):
            expect(page.locator(".ending.bad")).to_contain_text("answer key.txt" if name == "crashed" else "killed")
            expect(page.locator(".healthy")).to_have_count(0)

    page.goto(url)
    row = page.locator("tr", has=page.get_by_role("link", name=name, exact=True))
    expect(row.locator("[data-label=State]")).to_have_text(state)
    expect(row.locator("[data-label='Held out']")).to_contain_text(f"{figures[len(steps) - 1]}at step {steps[-1]}")
    expect(row.locator("[data-label=Gain] .figure")).to_have_text(figures[2:])


def test_a_break_parts_the_curves_and_a_tasks_history(page, url, runs):
    page.goto(f"{url}#/run?id=reconfigured")
    expect(page.locator(".break")).to_contain_text("After step 4, the tasks")
    assert plotted(page, "Reward", "x") == [[1, 2, 3, 4], [5, 6, 7, 8]]
    assert plotted(page, "Held out", "x") == [[0, 2, 4], [6, 8]]

    def tasks(*steps):
        return {each["task"] for step in steps for each in Run(runs / "reconfigured").rollouts.read(step, "train")}

    page.goto(f"{url}#/task?id=reconfigured&task={min(tasks(1, 2, 3, 4) & tasks(5, 6, 7, 8))}")
    expect(page.locator(".history > *")).to_contain_text(["Reward", "may be another question", "Reward"])
    ([before], [after]) = (plotted(page, "Reward", "x", place) for place in (0, 1))
    assert max(before) <= 4 < min(after)


def test_compare_has_each_runs_result_and_says_when_held_out_tasks_differ(page, url):
    page.goto(f"{url}#/compare?id=stopped&id=killed")
    expect(page.locator(".results [data-label='Held out']")).to_contain_text(["at step 0", "at step 2"])
    expect(page.locator(".results .finding")).to_have_count(0)
    page.goto(f"{url}#/compare?id=killed&id=reconfigured")
    expect(page.locator(".results .finding")).to_contain_text("From killed to reconfigured, the held-out tasks")


def test_a_kill_is_noticed_though_it_changes_no_file(runs):
    entry = Entry("killed", Run(runs / "killed"))
    with entry.run.locked():
        assert summary(entry)["state"] == "running"
    assert summary(entry)["state"] == "ended unexpectedly"


def test_a_job_that_waits_to_be_resumed_is_not_shown_as_failed(runs):
    shown = summary(Entry("job", Run(runs / "crashed"), "queued"))
    assert (shown["state"], shown["error"], shown["step"]) == ("queued", None, 11)


def test_the_first_and_latest_of_a_thousand_scores_are_their_own(runs, tmp_path):
    run = Run(shutil.copytree(runs / "killed", tmp_path / "run"))
    line, score = run.metrics()[0], run.evaluations()[0]
    lines = (json.dumps(line | {"step": step, "reward": step}) + "\n" for step in range(1, 1001))
    (run.folder / "metrics.jsonl").write_text("".join(lines))
    scores = [score | {"global_step": step, "reward_mean": step / 8} for step in range(1001)]
    write_table(run.folder / "eval/inline_eval.csv", scores)
    shown = overview(Entry("run", run))
    assert (shown["first"]["mean"], shown["latest"]["mean"]) == (0, 125)
    for name, ends in (("reward", [1, 1000]), ("eval/reward_mean", [0, 125])):
        values = shown["curves"][name]["segments"][0]["y"]
        assert [values[0], values[-1]] == ends and len(values) < 410


def test_a_report_has_no_local_path_and_reading_changes_no_file(runs, url, folder_of):
    def files():
        return {x: x.stat().st_mtime_ns for x in (runs / "crashed").rglob("*") if x.name != "report.html"}

    before, text = files(), write_report(runs / "crashed").read_text()
    for route in ("run", "episodes", "incomparable"):
        httpx.get(f"{url}api/{route}", params={"id": "crashed"}).raise_for_status()
    assert files() == before
    assert not [path for path in ("my project", folder_of("llama").parent, sapwood.__path__[0]) if str(path) in text]
    data = json.loads(re.search('type="application/json">(.*?)</script>', text)[1])
    assert "'…/answer key.txt'" in data["run"]["error"] and data["run"]["config"]["env.name"] == "…/quiz.py:Quiz"
    assert 'File "…/quiz.py"' in data["training"][0][0]["episodes"][0]["detail"]
    assert data["run"]["config"]["env.prompt"] == PROMPT and PROMPT in data["held_out"][0][0]["opening"][0]["text"]


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ('File "/home/ada/v 2/lib/site-packages/torch/nn.py", line 3', 'File "…/torch/nn.py", line 3'),
        ("can't read /cluster9/ada/my data/rows.csv, line 2: see /Users/ada.", "can't read …/rows.csv, line 2: see ~"),
        ("--key=/home/ada/k.txt or file:///home/ada/k.txt", "--key=…/k.txt or file://…/k.txt"),
        ("POST /v1/chat/completions at https://example.org/home/a/b gave 1/2/3", None),
        ("the reply /home/user/notes.txt is not the answer", None),
    ],
)
def test_only_local_paths_are_shortened(text, shared):
    paths = PathShortener("/cluster9/ada/runs/first")
    assert paths.in_message(text, keep="It is in /home/user/notes.txt") == (shared or text)
