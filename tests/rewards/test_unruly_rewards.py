"""Whatever a reward does in its worker affects only its own score."""

import asyncio
import os
import pickle
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest
from servers import is_gone, wait_for

from sapwood import InputError
from sapwood.config.choice import RewardChoice
from sapwood.config.sections import ScoringConfig
from sapwood.rewards.reward_process import timed_reward
from sapwood.rewards.scorer import Scorer
from sapwood.system.deadline import Deadline
from sapwood.system.worker_process import WorkerProcess

REWARD = """
import asyncio, os, subprocess, sys, threading, time

def fail(error):
    raise error

def reward(completion, row):
    print("chatter")
    return eval(completion)
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "own.py").write_text(REWARD)
    return tmp_path / "own.py"


def with_scorer(file, use, **config):
    async def run():
        scorer = Scorer(RewardChoice(name=f"{file}:reward"), ScoringConfig(**{"workers": 1} | config))
        try:
            return await use(lambda *texts: asyncio.gather(*(scorer.score(text, {}) for text in texts)))
        finally:
            await scorer.close()

    return asyncio.run(run())


def test_forks_exits_and_closed_output_leave_the_other_scores_alone(file):
    expected = {
        "1 if os.fork() else 99": 1,
        "2 if os.fork() else sys.exit()": 2,
        "sys.stdout.close() or os.close(1) or 3": 3,
        "sys.exit(0)": None,
        "fail(KeyboardInterrupt)": None,
        "fail(asyncio.CancelledError)": None,
        "os._exit(0) if os.fork() else time.sleep(999)": None,
        "4": 4,
    }
    scores = with_scorer(file, lambda score: score(*expected))
    assert [score.reward for score in scores] == list(expected.values())
    assert {score.failure for score in scores} == {None, "error"}
    assert "the reward tried to exit with SystemExit(0)" in scores[3].detail


def test_a_worker_that_died_while_idle_is_not_blamed_on_the_next_episode(file):
    async def use(score):
        (first,) = await score("threading.Timer(0.2, os._exit, [1]).start() or os.getpid()")
        os.waitid(os.P_PID, int(first.reward), os.WEXITED | os.WNOWAIT)  # it is a zombie before all its threads end
        return await score("5")

    assert with_scorer(file, use)[0].reward == 5


def test_a_reply_that_came_in_time_counts_though_the_event_loop_was_blocked(file, tmp_path):
    async def use(score):
        await score("0")
        asyncio.get_running_loop().call_later(0.01, time.sleep, 1.2)
        return await score("time.sleep(0.05) or 6")

    assert with_scorer(file, use, timeout_seconds=1)[0].reward == 6


def test_a_queue_for_workers_does_not_count_towards_the_deadline(file):
    async def use(score):
        async def episode():
            return (await score("time.sleep(0.3) or 7"))[0].reward

        async with (deadline := Deadline(0.2)).enforced():
            return await asyncio.gather(*(deadline.run(episode(), set()) for _ in range(3)))

    assert with_scorer(file, use) == [7, 7, 7]


def test_a_reward_that_is_edited_in_a_run_is_never_mixed_with_the_old_one(file):
    async def use(score):
        await score("time.sleep(0.01) or 0")  # slow enough for more workers to be wanted
        file.write_text(REWARD.replace("eval(completion)", "100"))
        assert [found.reward for found in await score("1", "2", "3")] == [1, 2, 3]
        await score("os._exit(1)")
        with pytest.raises(InputError, match="was edited while the run trained"):
            await score("4")

    with_scorer(file, use, workers=4)


@pytest.mark.slow
def test_a_script_may_be_edited_while_its_own_reward_is_in_use(tmp_path):
    (tmp_path / "script.py").write_text("""if True:
        import asyncio, pathlib, sapwood
        from sapwood.config.choice import RewardChoice
        from sapwood.config.sections import ScoringConfig
        from sapwood.rewards.scorer import Scorer
        @sapwood.register_reward("own")
        def own(completion, row):
            return 8
        scorer = Scorer(RewardChoice(name="own"), ScoringConfig())
        pathlib.Path(__file__).write_text("the_next_experiment = 1")
        print(asyncio.run(scorer.score("", {})).reward)""")
    assert float(subprocess.check_output([sys.executable, tmp_path / "script.py"])) == 8


@pytest.mark.slow
@pytest.mark.parametrize("leaves", ["None", "threading.Timer(999, print).start()"])
def test_nothing_that_a_reward_left_outlives_a_killed_trainer(file, leaves):
    script = f"""if True:
        import asyncio, time
        from sapwood.config.choice import RewardChoice
        from sapwood.config.sections import ScoringConfig
        from sapwood.rewards.scorer import Scorer
        scorer = Scorer(RewardChoice(name="{file}:reward"), ScoringConfig())
        print(asyncio.run(scorer.score("{leaves} or subprocess.Popen(['sleep', '99']).pid", dict())), flush=True)
        time.sleep(99)"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        left = psutil.Process(trainer.pid).children(recursive=True)
        trainer.kill()
    assert len(left) == 2
    wait_for(lambda: all(map(is_gone, left)), 30)


def test_a_worker_whose_socket_closes_ends_its_children_though_its_parent_seems_alive(file):
    worker = WorkerProcess("reward", pickle.dumps(partial(timed_reward, f"{file}:reward", {})))
    try:
        worker.send(([("subprocess.Popen(['sleep', '99']).pid", {})],), 60)
        left = psutil.Process(int(worker.recv()[0][0].reward))
        worker._pipe.close()
        wait_for(lambda: is_gone(left) and worker.has_exited(), 30)
        assert worker._process.returncode == 0
    finally:
        worker.close()
