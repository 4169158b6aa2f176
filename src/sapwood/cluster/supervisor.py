"""`Crew`: a run's groups of workers, and the count of how many have had to be replaced."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from sapwood.cluster.runtime.group import WorkerGroup
from sapwood.cluster.runtime.handle import Member
from sapwood.cluster.runtime.ray_cluster import Cluster, Site
from sapwood.config.cluster import ClusterConfig
from sapwood.core.errors import InputError, LearnerLostError, SapwoodError, WorkerLostError

log = logging.getLogger(__name__)


class Crew:
    def __init__(self, cluster: Cluster, config: ClusterConfig, sites: dict[str, list[Site]]) -> None:
        self.cluster, self._config, self._sites = cluster, config, sites
        self._groups: dict[str, WorkerGroup] = {}
        self._restarts = 0
        self._end: SapwoodError | None = None

    def start(self, component: str, group: WorkerGroup) -> None:
        """It doesn't wait, so that all the groups start side by side."""
        group._start(self.cluster, self._sites[component], component)
        self._groups[component] = group

    def restart_actors(self, group: WorkerGroup) -> None:
        with self._replacing(self._sites["actor"]):
            self.start("actor", group)

    def members(self, component: str) -> list[Member]:
        return list(self._groups[component]._members) if component in self._groups else []

    def recover(self, lost: WorkerLostError) -> None:
        """Replaces the worker, unless that is done. With the actors gone there is nothing to play, so it raises."""
        if (
            self._end
            or lost.worker in (member.seat.id for member in self.members("actor"))
            or not self.members("actor")
        ):
            raise self.lose_learner(lost)
        for component, group in self._groups.items():
            for rank, member in enumerate(group._members):
                if member.seat.id == lost.worker:
                    if end := self._count(lost):
                        raise end
                    log.warning("%s. It is replaced, and its work is done again.", lost)
                    with self._replacing([self._sites[component][rank]]):
                        group._replace(rank)

    def lose_learner(self, lost: WorkerLostError) -> SapwoodError:
        """The error to raise: one that restarts training, or once the restarts are used up, one that ends it."""
        if self._end is None and self.members("actor"):
            self._groups["actor"]._kill()
            self._count(lost)
        return self._end or LearnerLostError(str(lost))

    def _count(self, lost: WorkerLostError) -> SapwoodError | None:
        self._restarts += 1
        if self._restarts > self._config.max_restarts:
            used = f"the run has used its {self._config.max_restarts} restarts (cluster.max_restarts)"
            self._end = SapwoodError(f"{lost}, and {used}. It can be resumed.")
        return self._end

    @contextmanager
    def _replacing(self, sites: list[Site]) -> Iterator[None]:
        self.cluster._probe(sites)
        try:
            yield
        except InputError:
            raise SapwoodError(
                "a node has died, and no other has room for its workers. The run can be resumed."
            ) from None
