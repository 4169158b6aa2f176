"""`WorkerGroup`: the processes of one `Worker` class, called as one."""

import inspect
import sys
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

from sapwood.cluster.runtime.code_bundle import CodeBundle
from sapwood.cluster.runtime.handle import Handle, Member
from sapwood.cluster.runtime.host import ActorHost, AsyncActorHost, WorkerInfo
from sapwood.cluster.runtime.placement import PlacementStrategy
from sapwood.cluster.runtime.ray_cluster import Cluster, Site, node_of
from sapwood.cluster.runtime.serialization import Packed, pack
from sapwood.core.errors import InputError, SapwoodError, suggest
from sapwood.net.addresses import is_loopback

CLOSE_SECONDS = 5.0
_RESOURCE_FRACTION = 0.001
"""The fraction of a GPU or CPU slot that a process requests from Ray. It is tiny, so that many can share one."""


class WorkerProcesses:
    """A group's Ray actors, started on construction. Separate from `WorkerGroup`, which forwards methods to workers."""

    def __init__(self, kind: type, recipe: Packed, cluster: Cluster, sites: list[Site], name: str) -> None:
        if name in cluster.groups:
            raise InputError(f"a group named {name} is already running. Give `launch` another name.")
        self._kind, self._recipe, self._cluster, self._name = kind, recipe, cluster, name
        self.sites = list(sites)
        self.nodes = [""] * len(sites)
        """Where each rank was last started."""
        self._id, self._bundle = uuid.uuid4().hex, CodeBundle.of(cluster.files)
        self.members = [self._spawn(rank, reserved) for rank, reserved in enumerate(cluster.reserve(sites))]
        cluster.groups[name] = self.close

    def _spawn(self, rank: int, reserved: Any) -> Member:
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        cluster, site = self._cluster, self.sites[rank]
        self.nodes[rank] = node_of(reserved)
        device, store = "cuda" if site.kind == "gpu" else "cpu", cluster.store_address
        info = WorkerInfo(
            uuid.uuid4().hex, self._name, self._id, rank, len(self.sites), device, store, cluster.timeout_seconds
        )
        variables = {"OMP_NUM_THREADS": str(site.threads)} | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
        if is_loopback(store[0]):
            loopback = "lo0" if sys.platform == "darwin" else "lo"
            variables |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        is_async = bool(inspect.getmembers(self._kind, inspect.iscoroutinefunction))
        base = AsyncActorHost if is_async else ActorHost
        host: Any = ray.remote(type(f"{self._name}_{rank}", (base,), {}))  # the name that `ps` shows
        actor = host.options(
            num_cpus=_RESOURCE_FRACTION * (site.kind == "cpu"),
            num_gpus=_RESOURCE_FRACTION * (site.kind == "gpu"),
            scheduling_strategy=PlacementGroupSchedulingStrategy(reserved),
        ).remote(info, variables | cluster.variables, self._bundle, self._recipe)
        return Member(actor, info)

    def replace(self, rank: int, site: Site) -> None:
        """Restarts one rank. Only for workers that don't communicate, since the new one joins no process group."""
        import ray

        ray.kill(self.members[rank].actor)
        (reserved,), self.sites[rank] = self._cluster.reserve([site]), site
        self.members[rank] = self._spawn(rank, reserved)

    def kill(self) -> None:
        import ray

        if self.members:
            del self._cluster.groups[self._name]
        while self.members:
            ray.kill(self.members.pop().actor)

    def close(self) -> None:
        try:
            if self.members:
                with suppress(SapwoodError):
                    Handle(self.members, "close").wait(CLOSE_SECONDS)
        finally:
            self.kill()


class Ranks:
    """Calling a method of the workers' class calls it on each of these ranks, and returns a `Handle`."""

    def __init__(self, kind: type, members: list[Member]) -> None:
        self._kind, self._members = kind, members

    def __getattr__(self, method: str) -> Callable[..., Handle]:
        if method.startswith("_") or not callable(getattr(self._kind, method, None)):
            known = [] if method.startswith("_") else [name for name in dir(self._kind) if not name.startswith("_")]
            raise AttributeError(f"the workers have no public method {method}. {suggest(method, known)}")
        if not self._members:
            raise InputError(f"this group of {self._kind.__name__} is not running")
        return partial(Handle, list(self._members), method)

    def __len__(self) -> int:
        return len(self._members)


class WorkerGroup(Ranks):
    def __init__(self, kind: type, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        super().__init__(kind, [])
        self._recipe = pack((kind, args, kwargs))

    def launch(
        self, cluster: Cluster, placement: PlacementStrategy | str = "per_node", name: str | None = None
    ) -> Self:
        """Starts the processes and waits until every worker is constructed. `name` defaults to the class's name."""
        strategy = PlacementStrategy.parse(placement) if isinstance(placement, str) else placement
        name = name or self._kind.__name__
        if self._members:
            raise InputError(f"this group of {self._kind.__name__} is already running")
        self._processes = WorkerProcesses(self._kind, self._recipe, cluster, cluster.locate(strategy), name)
        self._members = self._processes.members
        try:
            for member in self._members:
                cluster.store.set(f"worker/{name}/{member.info.rank}", member.info.id)
            Handle(self._members, None).wait()
        except BaseException:
            self._processes.kill()
            raise
        return self

    def on(self, *ranks: int) -> Ranks:
        """Selects a subset of the ranks: `group.on(0, 2).method()`."""
        if not ranks or not all(0 <= rank < len(self) for rank in ranks):
            raise InputError(f"name some of this group's {len(self)} ranks, and not {list(ranks)}")
        return Ranks(self._kind, [self._members[rank] for rank in ranks])

    def close(self) -> None:
        """Calls each worker's `close`, and ends its process."""
        if self._members:
            self._processes.close()
