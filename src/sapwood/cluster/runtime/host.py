"""The Ray actor in which a `Worker` lives. It sets the process up before any of the worker's code is imported."""

import inspect
import logging
import os
import re
import traceback
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache, partial
from typing import Any

from sapwood.cluster.runtime.code_bundle import CodeBundle
from sapwood.cluster.runtime.serialization import Packed, pack
from sapwood.core.errors import InputError, SapwoodError, WorkerLostError
from sapwood.system.exits import user_code
from sapwood.system.progress import on_progress
from sapwood.system.secrets import hide_secrets

STORE_SECONDS = 30.0
PROGRESS_CHECKS = 10
"""How often, within a timeout, a worker reports progress and its caller looks for that."""
_LOST_CONTACT = re.compile(r"connection (closed|reset|refused)|timed out|broken pipe|no route to host|remote process")


@dataclass(frozen=True)
class WorkerInfo:
    """A worker's identity and rank, and the cluster settings that it needs."""

    id: str
    group_name: str
    group_id: str
    rank: int
    world_size: int
    device: str
    store: tuple[str, int]
    timeout: float

    @property
    def label(self) -> str:
        return f"{self.group_name} worker {self.rank}"

    def progress(self, add: int = 0) -> int:
        """A count that rises while the worker is making progress. It is kept in the cluster's store."""
        try:
            return _connect(self.store, self.group_id).add(f"progress/{self.id}", add)
        except RuntimeError:  # out of the store's reach, a worker can still do a call that is within the timeout
            _connect.cache_clear()  # a TCPStore doesn't reconnect, and would answer with the replies that came late
            return 0


@lru_cache(maxsize=16)
def _connect(address: tuple[str, int], group_id: str) -> Any:
    """`group_id` is only part of the key, since a later cluster may have the same address."""
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    return TCPStore(*address, timeout=timedelta(seconds=STORE_SECONDS))


def _bind_gloo_to(address: str) -> None:
    """Gloo would advertise what the host's name resolves to, which is often loopback. The user's choice comes first."""
    import psutil

    for interface, found in psutil.net_if_addrs().items():
        if any(own.address == address for own in found):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


@dataclass(frozen=True)
class Failure:
    error: Exception
    is_secondary: bool
    """Whether the error came from torch.distributed, in which case the root cause is likely in another worker."""


class _ActorHost:
    def __init__(self, info: WorkerInfo, variables: dict[str, str], bundle: CodeBundle, recipe: Packed) -> None:
        import ray

        self.worker_info = info
        self._failure: Failure | None = None
        os.environ.update(variables)
        _bind_gloo_to(ray.util.get_node_ip_address())
        on_progress(partial(info.progress, 1), info.timeout / PROGRESS_CHECKS)
        logging.getLogger("sapwood").addHandler(logging.StreamHandler())  # Ray copies it to the launching process
        logging.getLogger("sapwood").setLevel(logging.INFO)
        try:
            root = bundle.unwrap()
            kind, args, kwargs = recipe.open(info.device)
            self._worker = worker = kind.__new__(kind)
            worker.worker_info, worker.code_root, worker.device = info, root, info.device
            worker.rank, worker.world_size, worker.group_name = info.rank, info.world_size, info.group_name
            with user_code("your code"):
                worker.__init__(*args, **kwargs)
        except Exception as error:
            self._failure = self._as_failure(error)

    def _invoke(self, method: str | None, arguments: Packed) -> Any:
        """Calls a method of the worker. `None` is a no-op, used to check that the worker was constructed."""
        if method is None:
            return None
        args, kwargs = arguments.open(self._worker.device)
        with user_code("your code"):  # Ray would take a `SystemExit` for the worker's death, and it would be retried
            return getattr(self._worker, method)(*args, **kwargs)

    def _as_failure(self, error: Exception) -> Failure:
        """Sapwood's errors and `OSError`s are sent as they are. Others go as text: the caller may lack their class."""
        is_plain = type(error).__module__ == "builtins" and isinstance(error, OSError) and error.errno is not None
        if is_plain or type(error).__module__ == SapwoodError.__module__:
            return Failure(error, False)
        text = hide_secrets("".join(traceback.format_exception(error)))
        kind = InputError if isinstance(error, InputError) else SapwoodError
        info, message = self.worker_info, str(error).lower()
        is_secondary = any(sign in message for sign in ("gloo", "nccl"))
        if is_secondary and _LOST_CONTACT.search(message):
            cause = hide_secrets(str(error)).splitlines()[0]
            return Failure(WorkerLostError(f"{info.label} has lost contact with its peers ({cause})", info.id), True)
        return Failure(kind(f"{info.label} failed:\n{text}"), is_secondary)


class ActorHost(_ActorHost):
    def call(self, method: str | None, arguments: Packed) -> Packed | Failure:
        try:
            return self._failure or pack(self._invoke(method, arguments))
        except Exception as error:
            return self._as_failure(error)


class AsyncActorHost(_ActorHost):
    async def call(self, method: str | None, arguments: Packed) -> Packed | Failure:
        try:
            result = None if self._failure else self._invoke(method, arguments)
            return self._failure or pack(await result if inspect.isawaitable(result) else result)
        except Exception as error:
            return self._as_failure(error)
