"""The child process that rewards and simulators share."""

import asyncio
import os
import pickle
import socket
import subprocess
import time
from contextlib import closing, nullcontext
from functools import partial

import pytest
import torch

from sapwood import SapwoodError
from sapwood.system.pickling import pickle_code
from sapwood.system.worker_process import ChildExitedError, WorkerProcess


def worker_of(function):
    return closing(WorkerProcess("the worker", pickle.dumps(partial(nullcontext, function))))


def test_a_late_reply_is_not_taken_for_the_next_one():
    with worker_of(subprocess.getoutput) as worker:
        asyncio.run(worker.call(None, 60))
        worker.send(("sleep 0.5; echo late",), 0.05)
        with pytest.raises(TimeoutError, match=r"the worker \(process \d+\) has not replied in 0.05 s"):
            worker.recv()
        assert asyncio.run(worker.call(("echo wanted",), 60)) == "wanted"


def test_an_error_comes_back_with_its_traceback_and_the_worker_goes_on():
    with worker_of(int) as worker:
        with pytest.raises(SapwoodError, match=r"(?s)the worker failed.*Traceback.*invalid literal"):
            asyncio.run(worker.call(("seven",), 60))
        assert asyncio.run(worker.call(("7",), 60)) == 7


def test_an_exit_is_reported_with_its_status():
    with worker_of(os._exit) as worker, pytest.raises(ChildExitedError, match="died with status 3"):
        asyncio.run(worker.call((3,), 60))


def test_a_tensor_is_sent_by_value():
    with worker_of(sum) as worker:
        assert asyncio.run(worker.call((torch.ones(3),), 60)) == 3


def test_a_default_socket_timeout_does_not_end_an_idle_worker():
    socket.setdefaulttimeout(30)
    try:
        with worker_of(int) as worker:
            for _ in range(3):
                assert asyncio.run(worker.call(("7",), 60)) == 7
                time.sleep(0.05)
    finally:
        socket.setdefaulttimeout(None)


def test_the_users_code_sees_no_arguments():
    with worker_of(eval) as worker:
        assert asyncio.run(worker.call(("__import__('sys').argv[1:]", {}), 60)) == []


def test_a_scripts_cached_function_can_be_sent_to_another_process():
    script = {"__name__": "__main__"}
    exec("import functools\n@functools.cache\ndef f(n): return n if n < 2 else f(n - 1) + f(n - 2)", script)
    copy = pickle.loads(pickle_code(script["f"]))
    assert copy is not script["f"] and copy(80) == 23416728348467685
