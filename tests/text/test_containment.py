"""Whatever an episode does is that episode's failure, or a clear stop with the step saved."""

import signal
import time

import pytest
from unruly import unruly

import sapwood
from sapwood.engine.sampler.scheduler import Scheduler
from sapwood.runs.run_folder import Run
from sapwood.system import deadline, signals, watchdog
from sapwood.text import collector


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(watchdog, "TICK_SECONDS", 0.05)
    monkeypatch.setattr(watchdog, "STOP_SECONDS", 0.1)
    monkeypatch.setattr(deadline, "CLEANUP_SECONDS", 0.05)
    monkeypatch.setattr(signals, "LEFTOVER_SECONDS", 0.05)


@pytest.fixture
def train(folder_of, tmp_path):
    """Two steps of four episodes, so the fifth episode is the first of step 2."""

    def train(code, *overrides, folder="run", **options):
        config = {"model": {"name": str(folder_of("llama")), "lora_rank": 2}, "env": unruly(code, **options)}
        config |= {"loop": {"iterations": 2, "batch_size": 1, "group_size": 4}, "eval": {"every_steps": 0}}
        return sapwood.train(sapwood.load_config(config | {"output_dir": tmp_path / folder}, overrides))

    return train


@pytest.fixture(autouse=True)
def no_plot(monkeypatch):
    monkeypatch.setattr("sapwood.runs.plot.plot_rewards", lambda run: None)


def failures(run):
    episodes = [episode for step in (1, 2) for episode in run.rollouts.read(step, "train")]
    assert len(episodes) == 8
    return [(number, e["failure"], e["detail"]) for number, e in enumerate(episodes, 1) if e["reward"] is None]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("argparse.ArgumentParser().parse_args(['--help'])", "tried to exit with SystemExit(0)"),
        ("os._exit(0)", "tried to exit with SystemExit(0) (<string>, line 2)"),
        ("raise KeyboardInterrupt", "raised KeyboardInterrupt()"),
        ("raise BaseException('odd')", "raised BaseException('odd')"),
        ("asyncio.current_task().cancel(); await ask()", "raised CancelledError()"),
        ("await asyncio.gather(soon(sys.exit, 4))", "SystemExit(4)"),
        ("await use(policy, lambda: os._exit(0))", "the tool tried to exit"),
        ("await use(policy, lambda: next(iter([])))", "the tool raised StopIteration"),
        ("return Score('high')", "reward must be a number"),
    ],
)
def test_an_exit_is_the_error_of_one_episode(train, code, cause):
    ((number, kind, detail),) = failures(train(code))
    assert (number, kind) == (5, "error") and cause in detail


def test_a_score_of_nan_is_left_out(train):
    assert failures(train("return Score(float('nan'))")) == [(5, "unscored", "the reward was nan")]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("await asyncio.Event().wait()", "hung for 0.5 s (rollouts.timeout_seconds)"),
        ("await deaf()", "unruly.py, line"),
        ("time.sleep(999)", "blocked for over 0.5 s (rollouts.timeout_seconds) (<string>, line 2)"),
        ("await asyncio.gather(soon(re.fullmatch, '(a+)+', 'a' * 99 + 'b'))", "blocked for over"),  # it holds the GIL
        ("while True: await ask()", "called the model over 9 times"),
    ],
)
def test_a_hang_is_the_timeout_of_one_episode(train, code, cause, monkeypatch):
    monkeypatch.setattr(collector, "MAX_CALLS", 9)
    train("pass", folder="warm")  # the first call of a process imports what it needs, which may take longer
    ((number, kind, detail),) = failures(train(code, "rollouts.timeout_seconds=0.5"))
    assert (number, kind) == (5, "timeout") and cause in detail


def test_waiting_for_the_sampler_or_behind_others_is_not_a_hang(train, monkeypatch):
    monkeypatch.setattr(watchdog, "TICK_SECONDS", 60)  # a busy machine must not look like blocking
    step = Scheduler._step
    monkeypatch.setattr(Scheduler, "_step", lambda self: time.sleep(0.6) or step(self))
    code = "if self.begun > 4:\n async with self.lock: await asyncio.sleep(0.2); await ask()"
    assert not failures(train(code, "rollouts.timeout_seconds=0.5", where="all", in_lockstep=False))


def test_a_tool_keeps_its_own_longer_timeout(train, monkeypatch):
    monkeypatch.setattr(watchdog, "TICK_SECONDS", 60)
    code = "assert not (await use(policy, lambda: time.sleep(2), timeout_seconds=60)).failed_calls"
    assert not failures(train(code, "rollouts.timeout_seconds=1"))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forks_and_leftover_tasks_change_no_weight(train):
    code = """if not os.fork(): return 7.0
with multiprocessing.get_context('fork').Pool(1) as pool: pool.apply_async(time.sleep, [999])
async def late(): await asyncio.sleep(0.01); await ask()
self.tasks = asyncio.create_task(late()), asyncio.create_task(deaf()), asyncio.create_task(soon(sys.exit))"""
    runs = train(code, where=1), train("pass", folder="plain")
    assert not failures(runs[0])
    assert len({next(run.checkpoint_path(2).glob("*.safetensors")).read_bytes() for run in runs}) == 1


@pytest.mark.parametrize(
    ("code", "where", "saved"),
    [
        ("sys.exit()", "start", []),
        ("raise asyncio.CancelledError", "start", []),
        ("os._exit(0)", "close", [2]),
        ("asyncio.get_running_loop().call_soon(sys.exit); await ask()", 5, [1]),
    ],
)
def test_an_exit_outside_any_episode_is_a_clear_stop(train, tmp_path, code, where, saved):
    with pytest.raises(sapwood.SapwoodError, match=r"your code (tried to exit|raised Cancel)"):
        train(code, where=where)
    assert Run(tmp_path / "run").checkpoint_steps() == saved


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_signal_saves_while_every_episode_blocks(train, tmp_path, number):
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    code = f"""if self.begun == 8: os.kill(os.getpid(), {int(number)}); self.begun = 9
while self.begun == 9: pass"""
    try:
        with pytest.raises(KeyboardInterrupt):
            train(code, where="all")
    finally:
        assert signal.signal(signal.SIGHUP, previous) == signal.SIG_DFL
    assert Run(tmp_path / "run").checkpoint_steps() == [1]


def test_a_file_that_exits_at_import_is_refused(tmp_path):
    (tmp_path / "script.py").write_text("import sys\n\nsys.exit(0)\n")
    with pytest.raises(sapwood.InputError, match=r"failed with SystemExit: 0 \(\S+script.py, line 3\)"):
        sapwood.load_config({"env": f"{tmp_path}/script.py:Env"})


@pytest.mark.slow
def test_a_rollout_worker_contains_its_episodes_too(train):
    code = """self.turn = turn = getattr(self, 'turn', 0) + 1
if turn == 5: sys.exit()
if turn == 6: await asyncio.Event().wait()
if turn == 7: time.sleep(999)"""
    run = train(code, "cluster={address: local, max_restarts: 0}", "rollouts.timeout_seconds=5", where="all")
    assert [kind for _, kind, _ in failures(run)] == ["error", "timeout", "timeout"]
