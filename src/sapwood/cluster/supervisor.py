"""`Supervisor`: starts a run's groups of workers, and replaces those that die, up to a limit."""

import logging

from sapwood.cluster.runtime.group import WorkerProcesses
from sapwood.cluster.runtime.handle import Member
from sapwood.cluster.runtime.ray_cluster import Cluster, Site
from sapwood.cluster.runtime.serialization import pack
from sapwood.cluster.worker_config import WorkerConfig
from sapwood.config.cluster import ClusterConfig
from sapwood.core.errors import InputError, LearnerLostError, SapwoodError, WorkerLostError

log = logging.getLogger(__name__)
_NO_ROOM = "a node died, and no other has room for its {} workers. The run can be resumed."


class Supervisor:
    def __init__(
        self, cluster: Cluster, config: ClusterConfig, sites: dict[str, list[Site]], sent: WorkerConfig
    ) -> None:
        self.cluster, self._config, self._sites, self._sent = cluster, config, sites, sent
        self._groups: dict[str, WorkerProcesses] = {}
        self._restarts = 0
        self._lost_nodes: set[str] = set()
        self._fatal_error: SapwoodError | None = None

    def start(self, component: str, kind: type, *arguments: object) -> None:
        """Launches a component's workers without waiting, so that all the groups start in parallel."""
        recipe = pack((kind, (self._sent, *arguments), {}))
        self._groups[component] = WorkerProcesses(kind, recipe, self.cluster, self._sites[component], component)

    def restart_actors(self, kind: type) -> None:
        self.cluster.wait_for_nodes(nodes := self._groups["actor"].nodes)
        self._lost_nodes |= set(nodes) - self.cluster.live_nodes()  # the restart of the actors has counted for these
        try:
            self.start("actor", kind)
        except InputError:
            raise SapwoodError(_NO_ROOM.format("actor")) from None

    def members(self, component: str) -> list[Member]:
        return list(self._groups[component].members) if component in self._groups else []

    def recover(self, lost: WorkerLostError) -> None:
        """Replaces a lost worker, unless that is already done. Raises if the actors, and so the weights, are gone."""
        actors = [member.info.id for member in self.members("actor")]
        if self._fatal_error or not actors or lost.worker in actors:
            raise self.on_learner_lost(lost)
        for component, group in self._groups.items():
            for rank, member in enumerate(group.members):
                if member.info.id == lost.worker:
                    self.cluster.wait_for_nodes([group.nodes[rank]])
                    if end := self._count_restart(lost, group.nodes[rank]):
                        raise end
                    log.warning("%s. Replacing it and retrying its work.", lost)
                    self._replace(component, rank)

    def _replace(self, component: str, rank: int) -> None:
        """If its node has gone and no resource is free, it shares the least used one of its group."""
        group = self._groups[component]
        try:
            group.replace(rank, group.sites[rank])
        except InputError:
            alive = self.cluster.live_nodes()
            if not (hosts := [other for other, node in enumerate(group.nodes) if node in alive]):
                raise SapwoodError(_NO_ROOM.format(component)) from None
            host = min(hosts, key=lambda other: group.sites.count(group.sites[other]))
            log.warning("No resource is free for %s worker %d, so it shares that of worker %d.", component, rank, host)
            group.replace(rank, group.sites[host])

    def on_learner_lost(self, lost: WorkerLostError) -> SapwoodError:
        """Kills the actors. Returns the error to raise: it restarts training, or ends it if no restarts are left."""
        if self._fatal_error is None and self.members("actor"):
            group = self._groups["actor"]
            nodes = {member.info.id: node for member, node in zip(group.members, group.nodes, strict=True)}
            group.kill()
            self._count_restart(lost, nodes.get(lost.worker))
        return self._fatal_error or LearnerLostError(str(lost))

    def _count_restart(self, lost: WorkerLostError, node: str | None) -> SapwoodError | None:
        """A node that has died counts once, however many workers it had."""
        self._restarts += node not in self._lost_nodes
        if node and node not in self.cluster.live_nodes():
            self._lost_nodes.add(node)
        if self._restarts > self._config.max_restarts:
            used = f"the run has used its {self._config.max_restarts} restarts (cluster.max_restarts)"
            self._fatal_error = SapwoodError(f"{lost}, and {used}. It can be resumed.")
        return self._fatal_error
