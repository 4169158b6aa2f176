"""`ControlCollector`: chooses the episodes and seeds of each training step or evaluation, and rolls them out."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, groupby
from random import Random

import torch

from sapwood.config.schema import Config
from sapwood.control.demonstrations.source import Demonstrations, scripted_episodes, stored_episodes
from sapwood.control.devices import Devices
from sapwood.control.envs.batched_env import BatchedEnv, Observations
from sapwood.control.policies.base_policy import BasePolicy, Prediction, new_policy
from sapwood.control.policies.pretrained_policy import PretrainedPolicy, load_policy_on
from sapwood.control.policy_files import assign_state
from sapwood.control.rollout.rollout_runner import RolloutRunner, start_seed, unfinished_of
from sapwood.control.world_model.ensemble import ImaginedEnv, LearntDynamics
from sapwood.core.records import Episode, Group, Share, UnfinishedEpisode, derive_seed
from sapwood.core.registry import POLICIES
from sapwood.system.watchdog import call_with_limit

log = logging.getLogger(__name__)


@dataclass
class Snapshot:
    """A policy to roll out. It carries the last batch's unfinished episodes, so a collector has no state to save."""

    policy: BasePolicy | dict[str, torch.Tensor]
    """On a cluster it is a state dict, because a class from the user's file has another module name in each process."""
    unfinished: Sequence[UnfinishedEpisode]
    dynamics: LearntDynamics | None = None
    """The world model, once it has been fitted."""


class ControlCollector:
    def __init__(self, runner: RolloutRunner, config: Config, demonstrations: Demonstrations, share: Share) -> None:
        self._runner, self._config, self._devices, self._share = runner, config, Devices.of(config), share
        self._policy: BasePolicy | None = None
        """On a cluster, the one copy that each snapshot's tensors are loaded into."""
        self._demonstrations = demonstrations
        self._has_warned = False
        self._last: tuple[int, list[UnfinishedEpisode]] | None = None
        """The last step and its unfinished episodes. A collector that runs ahead has them before any snapshot does."""

    async def collect(self, policy: Snapshot | None, step: int, draw: int) -> list[Group]:
        assert policy is not None, "only a language model has a warm start"
        loop, share, seed = self._config.loop, self._share, derive_seed(self._config.seed, step, draw)
        if demos := self._demonstrations:
            drawn = Random(seed).sample(range(len(demos)), min(loop.batch_size, len(demos)))
            return [(episode,) for episode in demos.episodes(share.of(drawn))]
        own, decide = share.of(range(loop.batch_size)), self._action_fn(policy, 1.0, seed)
        if model := self._config.control.world_model:
            is_due = not policy.dynamics or (step - 1) % model.every_steps == 0
            real = await self._episodes(self._runner, decide, share.of(range(model.real_batch_size * is_due)), seed)
            imagined = await self._imagine(policy.dynamics, decide, own, derive_seed(seed)) if policy.dynamics else []
            return _by_task(self._checked(real)) + _by_task(imagined)
        if not (horizon := self._config.control.horizon):
            return _by_task(self._checked(await self._episodes(self._runner, decide, own, seed)))

        if self._last and self._last[0] == step - 1:
            unfinished = self._last[1]
        else:
            unfinished = [replace(e, row=e.row - own.start) for e in policy.unfinished if e.row in own]
        starts = self._endless_starts(seed)
        episodes = await self._runner.run(decide, starts, training=True, horizon=horizon, unfinished=unfinished)
        self._last = step, unfinished_of(episodes)
        return [(_with_global_row(own.start, episode),) for episode in self._checked(episodes)]

    async def _episodes(
        self, runner: RolloutRunner, decide: partial[Prediction], tasks: range, seed: int
    ) -> list[Episode]:
        starts = ((task, start_seed(False, seed, task)) for task in tasks for _ in range(self._config.loop.group_size))
        return await runner.run(decide, starts, training=True)

    def _endless_starts(self, seed: int) -> Iterator[tuple[int, int]]:
        return ((task, start_seed(False, seed, task)) for task in count(self._share.index, self._share.count))

    async def _imagine(
        self, dynamics: LearntDynamics, decide: partial[Prediction], tasks: range, seed: int
    ) -> list[Episode]:
        """Rolls out in the world model. No episode continues into the next batch, since the model may change."""
        control, env = self._config.control, ImaginedEnv(dynamics)
        env.open(len(tasks) * self._config.loop.group_size, renders=False)
        # The model has learnt the rewards and terminations that `control.reward` produced.
        rules = control.model_copy(update={"reward": "environment", "max_episode_steps": dynamics.episode_steps})
        device = self._devices.rollouts  # where the world model is, and so where its actions go
        runner = RolloutRunner(env, rules, Devices(device, device), timeout=None)
        if control.horizon:
            episodes = await runner.run(decide, self._endless_starts(seed), training=True, horizon=control.horizon)
        else:
            episodes = await self._episodes(runner, decide, tasks, seed)
        imagined = ((e, replace(e.trajectory, unfinished=None, is_imagined=True)) for e in episodes if e.trajectory)
        return [replace(episode, is_reported=False, trajectory=trajectory) for episode, trajectory in imagined]

    async def evaluate(self, policy: Snapshot) -> list[Group]:
        """Runs the held-out episodes, with the same start states and random seeds every time."""
        config, suite = self._config.eval, self._runner.env.seeded_suite
        own = self._share.of(range(min(config.max_tasks, suite.episodes) if suite else config.max_tasks))
        seed_of = suite.held_out_seed if suite else partial(start_seed, True, "eval")
        starts = ((n, seed_of(n)) for n in own for _ in range(config.samples))
        decide = self._action_fn(policy, config.temperature, derive_seed("eval"))
        gifs = config.gifs - own.start * config.samples
        return _by_task(await self._runner.run(decide, starts, training=False, gifs=gifs))

    def _action_fn(self, snapshot: Snapshot, temperature: float, seed: int) -> partial[Prediction]:
        generator = torch.Generator(self._devices.policy).manual_seed(seed + self._share.index)
        policy = self._policy_of(snapshot)
        self._runner.skips_idle_rows = isinstance(policy, PretrainedPolicy)
        decide = partial(policy.predict_action_batch, temperature=temperature, generator=generator)
        if self._devices.rollouts != self._devices.policy:
            decide = partial(_decide_on, self._devices.policy, decide)
        if self._config.policy.name in POLICIES.builtins:
            return decide
        return partial(call_with_limit, "the policy", self._config.rollouts.timeout_seconds, decide)

    def _policy_of(self, snapshot: Snapshot) -> BasePolicy:
        if not isinstance(snapshot.policy, BasePolicy):
            if self._policy is None:
                self._policy = load_policy_on(self._devices.policy, self._config.policy, self._runner.env.spaces)
            assign_state(self._policy, snapshot.policy)
            snapshot.policy = self._policy  # a worker drops a snapshot before it takes the next
        return snapshot.policy

    def _checked(self, episodes: list[Episode]) -> list[Episode]:
        if self._config.control.reward == "success" and episodes and "success" not in episodes[0].score.metrics:
            if not self._has_warned:
                log.warning("control.reward is success, but no step's info had `success` or `is_success`.")
            self._has_warned = True
        return episodes


def _decide_on(device: torch.device, decide: partial[Prediction], observations: Observations) -> Prediction:
    """Calls a policy on its device, for rollouts that are kept in host memory."""
    return Prediction(*(part.cpu() for part in decide({name: x.to(device) for name, x in observations.items()})))


def _with_global_row(first: int, episode: Episode) -> Episode:
    """Converts an unfinished episode's row from this worker's numbering to the whole batch's."""
    if not (first and (trajectory := episode.trajectory) and (rest := trajectory.unfinished)):
        return episode
    return replace(episode, trajectory=replace(trajectory, unfinished=replace(rest, row=first + rest.row)))


def _by_task(episodes: Sequence[Episode]) -> list[Group]:
    return [tuple(group) for _, group in groupby(episodes, lambda episode: episode.task)]


async def new_collector(env: BatchedEnv, config: Config, share: Share) -> ControlCollector:
    devices, control = Devices.of(config), config.control
    runner = RolloutRunner(env, control, devices, config.rollouts.timeout_seconds)
    stored = stored_episodes(control, env.spaces)
    scripted = await scripted_episodes(runner, control, config.seed) if control.expert_episodes else []
    chunk = new_policy(config.policy, env.spaces).chunk if control.is_cloning else 1
    demonstrations = Demonstrations(stored, scripted, env.spaces, chunk, devices.rollouts)
    return ControlCollector(runner, config, demonstrations, share)
