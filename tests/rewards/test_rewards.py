import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from sapwood import InputError, get_reward, register_reward
from sapwood.config.choice import RewardChoice
from sapwood.config.sections import ScoringConfig
from sapwood.rewards.scorer import Scorer

REWARDS = """
import asyncio, os, pathlib, time

def calculate(completion, row):
    if "note" in row:
        pathlib.Path(row["note"]).write_text(str(os.getpid()))
    print("chatter")
    return eval(completion)

async def meet(completion, row):
    folder = pathlib.Path(row["folder"])
    (folder / completion).touch()
    while len(list(folder.iterdir())) < 4:
        await asyncio.sleep(0.01)
    return {"reward": int(completion), "met": True}
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "own.py").write_text(REWARDS)
    return tmp_path / "own.py"


def score(reward, completions, row=None, **config):
    async def run():
        scorer = Scorer(RewardChoice(name=reward), ScoringConfig(**config))
        try:
            return await asyncio.gather(*(scorer.score(completion, row or {}) for completion in completions))
        finally:
            await scorer.close()

    return asyncio.run(run())


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [(" Yes\n", "yes", 1), ("7", 7, 1), ("1", 1.0, 1), ("7", "007", 0), ("yes, no", "yes", 0), ("true", True, 1)],
)
def test_exact_match(completion, answer, reward):
    assert get_reward("exact_match")(completion, {"answer": answer}) == {"reward": reward, "correct": reward}


@pytest.mark.parametrize(
    ("completion", "reward", "last_number"),
    [("1250", 1, 1), (" $1,250.00.", 1, 1), ("-1250", 0.1, 0), ("It is 1250.", 0, 1), ("1250 or 7", 0, 0), ("", 0, 0)],
)
def test_number_match(completion, reward, last_number):
    result = get_reward("number_match")(completion, {"answer": 1250})
    assert (result["reward"], result["last_number_correct"]) == (reward, last_number)


def test_rewards_run_at_the_same_time(file, tmp_path):
    (tmp_path / "meeting").mkdir()
    scores = score(f"{file}:meet", "0123", {"folder": tmp_path / "meeting"}, workers=4)
    assert [(s.reward, s.metrics) for s in scores] == [(n, {"met": 1}) for n in range(4)]


@pytest.mark.parametrize("endless", ["9**9**9**9", "time.sleep(999)"])
def test_an_endless_reward_is_really_stopped_even_off_the_main_thread(file, tmp_path, endless):
    before = set(psutil.Process().children())
    with ThreadPoolExecutor(1) as thread:
        arguments = (f"{file}:calculate", [endless, "1 + 1"], {"note": tmp_path / "pid"})
        stuck, after = thread.submit(score, *arguments, workers=1, timeout_seconds=1).result()
    assert (stuck.reward, stuck.failure, after.reward) == (None, "timeout", 2)
    assert set(psutil.Process().children()) <= before


def test_an_endless_reward_does_not_outlive_a_killed_trainer(file, tmp_path):
    note = tmp_path / "pid"
    script = f"""
import asyncio
from sapwood.rewards.scorer import RewardChoice, Scorer, ScoringConfig
scorer = Scorer(RewardChoice(name="{file}:calculate"), ScoringConfig(timeout_seconds=2))
asyncio.run(scorer.score("9**9**9**9", {{"note": "{note}"}}))
"""
    with subprocess.Popen([sys.executable, "-c", script]) as trainer:
        while trainer.poll() is None and not (note.exists() and note.read_text()):
            time.sleep(0.01)
        trainer.kill()
    worker, deadline = int(note.read_text()), time.monotonic() + 60
    while is_running(worker) and time.monotonic() < deadline:
        time.sleep(0.1)
    if is_running(worker):
        os.kill(worker, signal.SIGKILL)
        pytest.fail("the worker was still running")


def test_each_kind_of_failure_is_told_apart_and_harms_no_other_call(file):
    completions = ["1/0", "os._exit(3)", "'0.5'", "{'score': 1}", "None", "float('nan')", "True"]
    raised, exited, text, unnamed, none, nan, fine = score(f"{file}:calculate", completions, workers=1)
    assert [s.failure for s in (raised, exited, text, unnamed, none, nan)] == ["error"] * 4 + ["unscored"] * 2
    assert "own.py" in raised.detail
    assert "ZeroDivisionError" in raised.detail
    assert "must be a number" in text.detail
    assert "needs the key 'reward'" in unnamed.detail
    assert fine.reward == 1


def test_a_reward_registered_in_this_process_reaches_the_workers():
    bonus, lock = 3, threading.Lock()
    register_reward("closure")(lambda completion, row: len(completion) + bonus)
    register_reward("locked")(lambda completion, row: lock.locked())
    assert score("closure", ["ab"])[0].reward == 5
    with pytest.raises(InputError, match="file of its own"):
        score("locked", ["ab"])


def test_a_quick_reward_needs_one_process(tmp_path, monkeypatch):
    monkeypatch.setattr("sapwood.rewards.scorer.QUICK_SECONDS", 60)
    monkeypatch.setattr("sapwood.rewards.scorer.STUCK_SECONDS", 60)
    (tmp_path / "own.py").write_text("import os\ndef pid(completion, row):\n    return os.getpid()")
    assert len({each.reward for each in score(f"{tmp_path}/own.py:pid", "0123", workers=4)}) == 1
