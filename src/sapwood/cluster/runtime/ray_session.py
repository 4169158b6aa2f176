"""Starts a private local Ray instance, or joins a running cluster."""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from sapwood.core.errors import InputError
from sapwood.system.extras import import_extra

LOCAL_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""Despite its name, the second variable keeps Ray's servers on loopback on every operating system."""
CONNECT_SECONDS = 5.0


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Connects to Ray for the block. If the program is already connected, that connection is used and left open."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    with _environment({"RAY_USAGE_STATS_ENABLED": "0"} | (LOCAL_SETTINGS if address == "local" else {})):
        ray, psutil = import_extra("ray", "ray"), import_extra("psutil", "ray")
        before = set(psutil.Process().children())
        with _keep_sigterm_handler(), local_only() if address == "local" else _reachable(address):
            options = {"include_dashboard": False} if address == "local" else {}
            ray.init(address, logging_level=logging.ERROR, configure_logging=True, **options)
    started = set(psutil.Process().children()) - before

    def tree() -> list[Any]:
        processes = [*started]
        for process in started:
            with suppress(psutil.Error):
                processes += process.children(recursive=True)
        return processes

    reaper = [sys.executable, "-P", "-m", "sapwood.cluster.runtime.reaper", *(str(process.pid) for process in tree())]
    with subprocess.Popen(reaper, stdin=subprocess.PIPE, start_new_session=True):
        try:
            yield
        finally:
            processes = tree()
            with _keep_sigterm_handler():
                ray.shutdown()
            for process in processes:  # ray.shutdown() doesn't stop agents and workers; they exit only later
                with suppress(psutil.Error):
                    process.kill()


@contextmanager
def local_only() -> Iterator[None]:
    """Keeps a new Ray on loopback, with no outbound requests. Ray has no public setting for the two cases below.

    With its dashboard and statistics off, it still starts a process that asks cloud metadata servers where it is. And
    it reads the loopback variable only as it is imported, which the user's program may already have done.
    """
    from ray._private import node, ray_constants

    usual = node.Node.start_api_server, ray_constants.ENABLE_RAY_CLUSTER
    node.Node.start_api_server, ray_constants.ENABLE_RAY_CLUSTER = lambda *args, **kwargs: None, False
    try:
        yield
    finally:
        node.Node.start_api_server, ray_constants.ENABLE_RAY_CLUSTER = usual


@contextmanager
def _reachable(address: str) -> Iterator[None]:
    """Fails fast on a bad or unreachable address, which Ray itself would retry for minutes."""
    host, _, port = address.rpartition(":")
    if address != "auto" and ("://" in address or not host or not port.isdecimal()):
        raise InputError(f"a cluster's address is local, auto or HOST:PORT of its head node, not {address}")
    try:
        if address != "auto":
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
        yield
    except (OSError, OverflowError) as error:
        raise InputError(f"can't join a Ray cluster at {address}: {str(error).splitlines()[0]}") from None


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    previous = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in previous.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


@contextmanager
def _keep_sigterm_handler() -> Iterator[None]:
    """Restores our SIGTERM handler, which saves before exiting. The one that Ray installs exits at once."""
    with ExitStack() as exits:
        handler: Any = signal.getsignal(signal.SIGTERM)
        if threading.current_thread() is threading.main_thread() and handler is not None:
            exits.callback(signal.signal, signal.SIGTERM, handler)
        yield
