"""A command's process: a closed terminal or pipe, and what user code leaves in it."""

import fcntl
import os
import signal
import subprocess
import sys
import termios
from contextlib import contextmanager

import pytest
import yaml
from servers import SAPWOOD, wait_for
from unruly import unruly

from sapwood.runs.run_folder import Run
from sapwood.runs.status import status_of

slow = pytest.mark.slow


@contextmanager
def in_terminal(*command, on_hang_up=signal.SIG_DFL):
    """Yields the process, and its terminal's other side. Closing that hangs up."""
    ours, theirs = os.openpty()

    def attach():
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        signal.signal(signal.SIGHUP, on_hang_up)

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen(list(map(str, command)), **streams, start_new_session=True, preexec_fn=attach)
    os.close(theirs)
    try:
        with open(ours, "rb", buffering=0) as terminal:
            yield process, terminal
    finally:
        process.kill()
        process.wait()


def read_until(terminal, text):
    seen = b""
    while text not in seen:
        seen += terminal.read(4096)


@pytest.fixture
def endless(tmp_path):
    """A config that trains until it is stopped, and saves only then."""
    config = {"env": {"name": "gymnasium", "id": "CartPole-v1"}, "control": {"horizon": 8}, "eval": {"every_steps": 0}}
    config |= {"loop": {"iterations": 10**6, "epochs": 1, "num_substeps": 1}, "checkpoint": {"every_steps": 0}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config | {"output_dir": "run"}))
    return tmp_path / "config.yaml"


def assert_every_step_is_saved(folder):
    run = Run(folder)
    assert run.checkpoint_steps()[-1] == len(run.metrics()) > 0


@slow
def test_a_closed_terminal_saves_and_so_does_a_closed_pipe(endless, tmp_path):
    with in_terminal(*SAPWOOD, "train", endless) as (process, terminal):
        read_until(terminal, b"left")
        terminal.close()
        process.send_signal(signal.SIGHUP)  # as the shell does too
        assert process.wait(60) == 1
    assert_every_step_is_saved(tmp_path / "run")

    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    options["preexec_fn"] = lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)
    with subprocess.Popen([*SAPWOOD, "resume", tmp_path / "run"], **options) as process:
        read_until(process.stdout.raw, b"left")
        process.stdout.close()
        assert process.wait(60) == 1
    assert_every_step_is_saved(tmp_path / "run")


@slow
def test_a_closed_terminal_stops_a_whole_sweep(endless, tmp_path):
    with in_terminal(*SAPWOOD, "sweep", endless, "seed=1,2", "--output-dir", tmp_path / "sweep") as (process, terminal):
        read_until(terminal, b"left")
        terminal.close()
        assert process.wait(60) == 1
    assert_every_step_is_saved(tmp_path / "sweep/seed=1")
    assert not (tmp_path / "sweep/seed=2").exists()


@slow
def test_under_nohup_a_run_outlasts_its_terminal(endless, tmp_path):
    with in_terminal(*SAPWOOD, "train", endless, on_hang_up=signal.SIG_IGN) as (process, terminal):
        read_until(terminal, b"left")
        terminal.close()
        run = Run(tmp_path / "run")
        steps = len(run.metrics())
        wait_for(lambda: len(run.metrics()) > steps + 50 or process.poll() is not None)
        process.terminate()
        assert process.wait(60) == 1 and len(run.metrics()) > steps + 50
    assert_every_step_is_saved(run.folder)


@slow
def test_a_closed_terminal_saves_a_run_on_a_local_cluster(endless, tmp_path):
    with in_terminal(*SAPWOOD, "train", endless, "cluster.address=local") as (process, terminal):
        read_until(terminal, b"left")
        os.killpg(process.pid, signal.SIGHUP)  # a shell signals the whole job, and Ray's processes are part of it
        terminal.close()
        assert process.wait(120) == 1
    assert_every_step_is_saved(tmp_path / "run")


@slow
def test_a_closed_terminal_ends_the_service_in_good_order():
    with in_terminal(*SAPWOOD, "serve", "--port", "0") as (process, terminal):
        read_until(terminal, b"Models")
        terminal.close()
        assert process.wait(60) in (0, 1)  # 1 if it had yet to begin serving


@pytest.fixture
def run_unruly(folder_of, tmp_path):
    def run(*command, code, **options):
        config = {"model": {"name": str(folder_of("llama"))}, "env": unruly(code, **options), "output_dir": "run"}
        config |= {"loop": {"iterations": 2, "batch_size": 1, "group_size": 4}, "eval": {"every_steps": 0}}
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        return subprocess.run([*command, tmp_path / "config.yaml"], capture_output=True, text=True, timeout=200)

    return run


@pytest.mark.parametrize("code", ["os._exit(0)", pytest.param("sys.exit()", marks=slow)])
def test_a_command_never_succeeds_because_user_code_exited(run_unruly, code):
    done = run_unruly(*SAPWOOD, "preview", code=code, where="tasks")
    assert done.returncode == 1 and "tried to exit with SystemExit" in done.stderr


@slow
def test_a_command_ends_with_its_summary_whatever_an_episode_leaves(run_unruly):
    code = """threading.Timer(999, print).start(); multiprocessing.Process(target=time.sleep, args=[999]).start()
self.task = asyncio.create_task(asyncio.to_thread(time.sleep, 999)); await ask()
sys.stdout.close(); sys.stderr.close(); os.close(1); sys.stdout = open(os.devnull, 'w')"""
    script = "from sapwood.cli import containment, main; containment.LINGER_SECONDS = 3; main.main()"
    done = run_unruly(sys.executable, "-c", script, "train", code=code)
    assert done.returncode == 0 and "Weights" in done.stdout and "waiting up to 3 s" in done.stderr, done.stderr


@slow
def test_slow_exit_handlers_are_not_cut_short():
    script = """if True:
        import atexit, time
        from sapwood.cli import containment
        containment.QUIET_SECONDS, containment.LINGER_SECONDS = 0.1, 0.5
        atexit.register(lambda: (print("syncing"), time.sleep(0.8), print("synced")))
        with containment.whole_process():
            pass"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (done.stdout.split(), done.stderr) == (["syncing", "synced"], "")


@slow
def test_code_that_cannot_be_interrupted_ends_the_process_with_the_step_saved(run_unruly, tmp_path):
    script = "import sys, sapwood, sapwood.system.watchdog as watchdog; watchdog.STUCK_SECONDS = 1\n"
    script += "sapwood.train(sapwood.load_config(sys.argv[1], ['rollouts.timeout_seconds=3']))"
    code = "libc, lock = ctypes.CDLL(None), ctypes.create_string_buffer(99)\nwhile True: libc.pthread_mutex_lock(lock)"
    done = run_unruly(sys.executable, "-c", script, code=code)
    assert done.returncode == 1 and "can't be interrupted" in done.stderr
    status = status_of(run := Run(tmp_path / "run"))
    assert run.checkpoint_steps() == [1] and status.state == "failed" and status.error in done.stderr
