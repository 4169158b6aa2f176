"""Reads a submitted job's data as the job would, in a process of its own, so that no file can harm the service."""

import asyncio
import logging
import operator
import os
import pickle
from contextlib import closing, nullcontext, suppress
from functools import partial

from sapwood.config.schema import Config
from sapwood.core.errors import InputError, SapwoodError
from sapwood.system.process_tree import ProcessTree
from sapwood.system.worker_process import WorkerProcess
from sapwood.text.demonstrations import check_templates
from sapwood.text.groups import EnvGroupBuilder

MAX_SECONDS = 20.0
MAX_BYTES = 1_000_000_000
_POLL_SECONDS = 0.05


def check_data(config: Config) -> None:
    """Raises the error that the job would end with. Data too large to finish here is left to the job's own limits."""
    recipe = pickle.dumps(partial(nullcontext, operator.call))
    with closing(WorkerProcess("reading the data", recipe)) as worker, suppress(TimeoutError):
        try:
            asyncio.run(_watch(worker, config))
        except InputError:
            raise
        except SapwoodError as error:  # the reader has crashed
            paths = " or ".join(filter(None, map(config.env.options.get, ("path", "test_path"))))
            raise InputError(f"can't read {paths}: {str(error).splitlines()[-1]}") from None


async def _watch(worker: WorkerProcess, config: Config) -> None:
    tree = ProcessTree(await worker.call((os.getpid,), MAX_SECONDS))
    reading = asyncio.create_task(worker.call((_read_tasks, config), MAX_SECONDS))
    while not tree.memory_over(MAX_BYTES):
        if (await asyncio.wait([reading], timeout=_POLL_SECONDS))[0]:
            return reading.result()
    return None


def _read_tasks(config: Config) -> None:
    logging.disable()  # warnings belong in the job's log, and not the service's
    check_templates(config, EnvGroupBuilder.from_config(config))
