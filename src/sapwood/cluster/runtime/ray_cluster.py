"""`Cluster`: a connection to Ray, the resources reserved on it, and the workers' rendezvous store."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from sapwood.cluster.runtime.placement import Kind, PlacementStrategy
from sapwood.cluster.runtime.ray_session import connected
from sapwood.core.errors import InputError
from sapwood.net.addresses import listen

RESERVE_SECONDS = 5.0
_NAMES = {"gpu": "GPUs", "cpu": "CPU slots"}


@dataclass(frozen=True)
class Site:
    """Where one process runs."""

    node: str
    kind: Kind
    resources: tuple[int, ...]
    """Numbered within the node."""
    threads: int
    labels: Mapping[str, str]


class Cluster:
    """`address` is `local`, to start Ray on this machine, or `auto` or `HOST:PORT` to join a running cluster.

    Workers get the named environment `variables` and a copy of `files`. A wait on a worker ends after `timeout_seconds`
    in which Sapwood's samplers, trainers and simulators there have made no progress.
    """

    def __init__(
        self,
        address: str = "local",
        *,
        files: Sequence[str | Path] = (),
        variables: Sequence[str] = (),
        timeout_seconds: float = 1800.0,
    ) -> None:
        self.timeout_seconds = timeout_seconds
        self.files = [Path(path).resolve() for path in files]
        if unset := [name for name in variables if name not in os.environ]:
            raise InputError(f"can't pass the variable {unset[0]} to the workers: it is not set")
        self.variables = {name: os.environ[name] for name in variables}
        self._reserved: dict[tuple[str, Kind, int], Any] = {}
        self.groups: dict[str, Callable[[], None]] = {}
        with ExitStack() as exits:
            exits.enter_context(connected(address))
            self._listener = exits.enter_context(listen(self._nodes()[0]["NodeManagerAddress"], 0))
            self.store_address: tuple[str, int] = self._listener.getsockname()[:2]
            self._exits = exits.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops every worker, and Ray too if it was started here."""
        from ray.util import remove_placement_group

        with self._exits:
            for close in reversed(list(self.groups.values())):
                close()
            while self._reserved:
                remove_placement_group(self._reserved.popitem()[1])
            vars(self).pop("store", None)

    @cached_property
    def store(self) -> Any:
        """The rendezvous `TCPStore` for torch.distributed. It is in this process, so that it outlives any worker."""
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        timeout, listener = timedelta(seconds=self.timeout_seconds), self._listener.detach()
        host, port = self.store_address
        return TCPStore(host, port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=listener)

    def _nodes(self) -> list[dict[str, Any]]:
        """The live nodes: this process's first, then the others by address."""
        import ray

        here = ray.get_runtime_context().get_node_id()
        alive = (node for node in ray.nodes() if node["Alive"])
        return sorted(alive, key=lambda node: (node["NodeID"] != here, node["NodeManagerAddress"], node["NodeID"]))

    def locate(self, strategy: PlacementStrategy) -> list[Site]:
        nodes = [node for node in self._nodes() if dict(strategy.labels).items() <= node["Labels"].items()]
        where = f"the nodes labelled {dict(strategy.labels)}" if strategy.labels else "the cluster's nodes"
        if not nodes:
            raise InputError(f"no node has the labels {dict(strategy.labels)}")
        kind = strategy.resource or ("gpu" if any(_count(node, "gpu") for node in nodes) else "cpu")
        nodes = [node for node in nodes if _count(node, kind)]
        counts = [_count(node, kind) for node in nodes]
        numbered = [(node, index) for node, count in zip(nodes, counts, strict=True) for index in range(count)]
        if not numbered:
            raise InputError(f"{where} have no {_NAMES[kind]}")
        sites = []
        for own in strategy.place(counts, kind):
            if not own or not 0 <= min(own) <= max(own) < len(numbered):
                raise InputError(
                    f"a process asks for {list(own)}, and {where} have {_NAMES[kind]} 0-{len(numbered) - 1}"
                )
            node = numbered[own[0]][0]
            if any(numbered[number][0] is not node for number in own) or (kind == "gpu" and len(own) > 1):
                raise InputError(f"a process takes one GPU, or CPU slots of one node, and not {list(own)}")
            threads = len(own) if kind == "cpu" else int(node["Resources"].get("CPU", 1) // node["Resources"]["GPU"])
            indices = tuple(numbered[number][1] for number in own)
            sites.append(Site(node["NodeID"], kind, indices, max(1, threads), strategy.labels))
        if not sites:
            raise InputError("a placement needs at least one process")
        return sites

    def live_nodes(self) -> set[str]:
        return {node["NodeID"] for node in self._nodes()}

    def wait_for_nodes(self, nodes: Iterable[str]) -> None:
        """Waits until each node answers or is declared dead. Ray notices a dead node long after its workers."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        ping, nodes = ray.remote(lambda: None), set(nodes) & self.live_nodes()
        options = ({"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)} for node in nodes)
        pings = [ping.options(num_cpus=0, **own).remote() for own in options]
        ray.wait(pings, num_returns=len(nodes), timeout=self.timeout_seconds)

    def reserve(self, sites: Sequence[Site]) -> list[Any]:
        """A placement group for each site. Each resource has its own, which all the processes on it share.

        A resource whose node has died is taken from any other node that has the site's labels.
        """
        from ray.util import placement_group, remove_placement_group

        alive, new = self.live_nodes(), {}
        for site in sites:
            for key in ((site.node, site.kind, index) for index in site.resources):
                if key in self._reserved and key not in new and node_of(self._reserved[key]) not in alive:
                    remove_placement_group(self._reserved.pop(key))
                if key not in self._reserved:
                    labels = {"ray.io/node-id": site.node} if site.node in alive else dict(site.labels)
                    group = placement_group([{site.kind.upper(): 1}], bundle_label_selector=[labels])
                    new[key] = self._reserved[key] = group
        for (_, kind, _), group in new.items():
            if not group.wait(RESERVE_SECONDS):
                for key in new:
                    remove_placement_group(self._reserved.pop(key))
                raise InputError(f"some of the {_NAMES[kind]} that the placement needs are in use by other work on Ray")
        return [self._reserved[site.node, site.kind, site.resources[0]] for site in sites]


def node_of(reserved: Any) -> str:
    """The node that holds a placement group now, which need not be its site's. Empty if none does."""
    from ray.util import placement_group_table

    return placement_group_table(reserved)["bundles_to_node_id"][0]


def _count(node: Mapping[str, Any], kind: Kind) -> int:
    """Ray counts an Apple chip, such as an M3-Pro, as a GPU. It has neither CUDA nor NCCL."""
    is_apple = re.fullmatch(r"M\d(-\w+)?", node["Labels"].get("ray.io/accelerator-type", ""))
    return 0 if kind == "gpu" and is_apple else int(node["Resources"].get(kind.upper(), 0))
