"""`ClusterSetup`: runs rollouts and updates on Ray workers. This process keeps the loop and the run folder."""

import asyncio
from collections.abc import Set
from contextlib import ExitStack
from functools import cache

from sapwood.cluster.actor_workers import ActorWorker, ClusterLearner
from sapwood.cluster.helper_workers import EnvWorker, RewardWorker
from sapwood.cluster.published_weights import PublishedWeights
from sapwood.cluster.rollout_workers import ClusterCollector, RolloutWorker, RunAhead
from sapwood.cluster.runtime.placement import PlacementStrategy
from sapwood.cluster.runtime.ray_cluster import Cluster, Site
from sapwood.cluster.supervisor import Supervisor
from sapwood.cluster.worker_config import WorkerConfig
from sapwood.config.cluster import PlacementConfig
from sapwood.config.schema import TEXT, Config
from sapwood.core.errors import InputError
from sapwood.core.protocols import Setup
from sapwood.system.extras import require_extra
from sapwood.text.envs.env import SingleTurnEnv

_HELPERS = {"env": EnvWorker, "reward": RewardWorker}
CANCEL_ITERATIONS = 8
"""How many event loop iterations a cancellation needs to get from a batch's task to its workers."""


class ClusterSetup:
    """`local` is the single-process `Setup` of the same config. It only describes the tasks, and is never opened."""

    def __init__(self, config: Config, local: Setup) -> None:
        assert config.cluster is not None
        require_extra("ray", "ray")
        if config.cluster.backend == "megatron":
            require_extra("megatron", "megatron")
            from sapwood.engine.parallel.megatron.layout import require_supported

            require_supported(config.model.name, config.cluster)
        self._config, self._settings, self._local = config, config.cluster, local
        self.held_out_tasks, self.reward_bounds = local.held_out_tasks, local.reward_bounds
        self.fingerprint, self.held_out_fingerprint = cache(local.fingerprint), local.held_out_fingerprint
        self.task_hashes, self.notes_on_test_file = local.task_hashes, local.notes_on_test_file
        self._trained: Set[int] = frozenset()
        self._strategies = {name: self._strategy(name, own) for name, own in config.cluster.placements.items()}
        self._reward = None
        if "reward" in self._strategies:
            if not isinstance(env := getattr(local, "env", None), SingleTurnEnv):
                raise InputError(f"the environment {config.env.name} scores itself, so it has no reward component")
            self._reward = env.reward_choice
        self._exits = ExitStack()
        self._ahead: RunAhead[PublishedWeights] | None = None

    def leave_out(self, trained: Set[int]) -> int:
        count, self._trained = self._local.leave_out(trained), trained
        self.held_out_tasks = self._local.held_out_tasks
        return count

    def _strategy(self, component: str, own: PlacementConfig) -> PlacementStrategy:
        holds_model = component == "actor" or (
            component == "rollout" and (self._config.teacher or not self._config.engine)
        )
        resource = own.resource or (None if holds_model and self._config.model.device != "cpu" else "cpu")
        labels = self._settings.node_groups[own.node_group] if own.node_group else {}
        return PlacementStrategy.parse(own.placement, labels=labels, resource=resource)

    async def open(self) -> RunAhead[PublishedWeights]:
        config, settings = self._config, self._settings
        sent = WorkerConfig.of(config, self._reward)
        address, variables, seconds = settings.address, settings.variables, settings.timeout_seconds
        cluster = Cluster(address, files=sent.files, variables=variables, timeout_seconds=seconds)
        self._exits.enter_context(cluster)
        sites = self._place(cluster)
        cluster.reserve([site for own in sites.values() for site in own])
        self._supervisor = supervisor = Supervisor(cluster, settings, sites, sent)
        helper = next((name for name in _HELPERS if name in sites), None)
        if helper:
            supervisor.start(helper, _HELPERS[helper])
        supervisor.start("rollout", RolloutWorker, self.fingerprint(), helper, self._trained)
        supervisor.start("actor", ActorWorker)
        cluster.store  # noqa: B018 (starts the TCPStore)

        # Actors load later if they need a simulator's spaces, or the memory that a collocated engine must free first.
        waits = config.domain is not TEXT or (config.engine and config.engine.collocated)
        self._first = None if waits else ClusterLearner(supervisor, None)
        self._is_first = True
        collector = ClusterCollector(supervisor, getattr(getattr(self._local, "env", None), "max_failure_rate", 1.0))
        self._spaces = await collector.open()
        self._ahead = RunAhead(collector, config.phase_at)
        return self._ahead

    def _place(self, cluster: Cluster) -> dict[str, list[Site]]:
        config, sites = self._config, {}
        for component, strategy in self._strategies.items():
            try:
                sites[component] = cluster.locate(strategy)
            except InputError as error:
                raise InputError(f"can't place {component}: {error}") from None
        counts = {component: len(own) for component, own in sites.items()}
        actors, rollouts = counts["actor"], counts["rollout"]
        self._settings.replicas(actors)
        if sites["actor"][0].kind == "gpu" and len({(site.node, site.resources) for site in sites["actor"]}) < actors:
            raise InputError("each actor needs a GPU of its own, as NCCL does")
        if counts.get("env", rollouts) < rollouts:
            raise InputError(f"each of {rollouts} rollout workers needs an env worker, and there are {counts['env']}")
        option = config.env.traits.single_process_option
        if config.env.options.get(option or "") and counts.get("env", rollouts) > 1:
            raise InputError(f"only one process can use env.{option}, so place one rollout and at most one env worker")
        if config.control.horizon and rollouts > config.loop.batch_size:
            raise InputError(
                f"{rollouts} rollout workers can't share {config.loop.batch_size} environments (batch_size)"
            )
        return sites

    def new_learner(self) -> ClusterLearner:
        """Every call after the first restarts the actors, and cancels rollouts that use the old actors' weights."""
        if self._ahead and not self._is_first:
            self._ahead.cancel_pending()
            self._supervisor.restart_actors(ActorWorker)
        learner, self._first, self._is_first = self._first, None, False
        return learner or ClusterLearner(self._supervisor, self._spaces)

    async def best_constant_reward(self) -> None:
        return None

    async def close(self) -> None:
        with self._exits:
            if self._ahead:
                self._ahead.cancel_pending()
                for _ in range(CANCEL_ITERATIONS):
                    await asyncio.sleep(0)
