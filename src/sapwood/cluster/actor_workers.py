"""The `actor` component: every rank runs the learner on the whole batch, and the ranks split its model passes."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sapwood.cluster.published_weights import PublishedWeights
from sapwood.cluster.runtime.handle import Handle
from sapwood.cluster.runtime.worker import Worker
from sapwood.cluster.supervisor import Supervisor
from sapwood.cluster.worker_config import WorkerConfig
from sapwood.control.envs.spaces import Spaces
from sapwood.core.errors import InputError, WorkerLostError
from sapwood.core.protocols import Learner
from sapwood.core.records import Group, Metrics


class ActorWorker(Worker):
    _learner: Learner[Any]

    def __init__(self, sent: WorkerConfig) -> None:
        self._config = config = sent.config(self.code_root)
        if not (config.output_dir and config.output_dir.is_dir()):
            raise InputError(f"{self.worker_info.label} can't see {config.output_dir}. It must be on shared storage.")

    def open(self, spaces: Spaces | None) -> None:
        from sapwood.engine.model.device import choose_device
        from sapwood.engine.parallel.process_group import ProcessGroup

        config, group, device = self._config, ProcessGroup(self.process_group), choose_device(self._config.model.device)
        assert config.cluster is not None
        self.device = device.type
        if spaces:
            from sapwood.control.devices import Devices
            from sapwood.control.learner import new_learner

            self.device = Devices.of(config).rollouts.type
            self._learner = new_learner(spaces, config, group)
        else:
            from sapwood.text import factories

            model, plan = factories.load_parallel(config.model, device, config.cluster)
            model.log_backend()
            self._learner = factories.new_learner(model, config, plan)

    def publish(self) -> PublishedWeights:
        published = PublishedWeights.of(self._learner.snapshot(), self.worker_info)
        release_cached_memory()
        return published

    def run(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the learner. Every rank computes the same result, so only rank 0 returns it."""
        result = getattr(self._learner, method)(*arguments)
        return None if self.rank else result


def release_cached_memory() -> None:
    """Empties torch's CUDA cache, since another worker may share this GPU."""
    sys.modules["torch"].cuda.empty_cache()


class ClusterLearner:
    def __init__(self, supervisor: Supervisor, spaces: Spaces | None) -> None:
        self._supervisor, self._members = supervisor, supervisor.members("actor")
        self._opening: Handle | None = Handle(self._members, "open", spaces)
        self._published: PublishedWeights | None = None

    def _call(self, method: str, *arguments: Any) -> list[Any]:
        if not self._supervisor.members("actor"):
            raise self._supervisor.on_learner_lost(WorkerLostError("an actor worker has been lost"))
        try:
            if self._opening:
                self._opening.wait()
                self._opening = None
            return Handle(self._members, method, *arguments).wait()
        except WorkerLostError as lost:
            raise self._supervisor.on_learner_lost(lost) from None

    def _change_weights(self, method: str, *arguments: Any) -> Any:
        self._published = None
        return self._call("run", method, *arguments)[0]

    def snapshot(self, for_update: bool = False) -> PublishedWeights:
        self._published = self._published or PublishedWeights.joined(self._call("publish"))
        return self._published

    def add_reference_and_values(self, groups: Sequence[Group], step: int) -> list[Group]:
        return self._call("run", "add_reference_and_values", groups, step)[0]

    def update(self, groups: Sequence[Group], step: int, learning_rate: float, beta_kl: float) -> Metrics:
        return self._change_weights("update", groups, step, learning_rate, beta_kl)

    def start_from(self, folder: Path) -> None:
        self._change_weights("start_from", folder)

    def save(self, folder: Path) -> None:
        self._call("run", "save", folder)

    def load(self, folder: Path) -> None:
        self._change_weights("load", folder)
