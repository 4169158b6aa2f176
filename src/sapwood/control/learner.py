"""Turns trajectories with advantages into optimizer steps on a `BasePolicy`. An action here is a chunk."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sapwood.algorithms.advantages import discounted
from sapwood.algorithms.objective import divisors, needs_every_action, total_loss
from sapwood.config.schema import Config
from sapwood.control import policy_files
from sapwood.control.collector import Snapshot
from sapwood.control.decisions import Decisions, Scorer
from sapwood.control.devices import Devices
from sapwood.control.envs.spaces import Spaces, is_camera
from sapwood.control.minibatch_trainer import MinibatchTrainer
from sapwood.control.optimizer import AdamSettings, FlatAdam
from sapwood.control.policies.base_policy import BasePolicy
from sapwood.control.policies.features import RunningMoments
from sapwood.control.policies.pretrained_policy import PretrainedPolicy, load_policy_on, micro_batch_size
from sapwood.control.reference import Reference
from sapwood.control.rollout.buffer import steps_taken
from sapwood.control.rollout.rollout_runner import unfinished_of
from sapwood.control.world_model.dynamics import WorldModel
from sapwood.core.errors import InputError
from sapwood.core.records import Episode, Group, Metrics, StepSignals, Trajectory, UnfinishedEpisode, derive_seed
from sapwood.engine.parallel.process_group import SINGLE_PROCESS, ProcessGroup

MAX_SCALED_REWARD = 10.0
_NO_GAP: Metrics = {"logprob_gap": None, "logprob_gap_mean": None}


class ControlLearner:
    def __init__(self, policy: BasePolicy, config: Config, devices: Devices, ranks: ProcessGroup) -> None:
        self._policy, self._loop, self._control, self._seed = policy, config.loop, config.control, config.seed
        self._device, self._ranks = devices.rollouts, ranks
        size = micro_batch_size(policy, config.control)
        self._scorer = Scorer(policy, devices.policy, ranks, size, config.is_sharded)
        self._adam = FlatAdam(policy, _adam_settings(config), ranks)
        self._returns = RunningMoments()
        """Discounted return moments. Rewards are divided by their std, so one value_clip and value_coef suit all."""
        self._reference = Reference(policy) if self._loop.beta_kl else None
        self._unfinished: list[UnfinishedEpisode] = []
        self._updates_obs_stats, self._is_on_cluster = True, bool(config.cluster)
        settings = self._control.world_model
        self._world_model = WorldModel(settings, policy, self._seed, self._device) if settings else None

    @property
    def _has_stepped(self) -> bool:
        return bool(self._adam.steps)

    def snapshot(self, for_update: bool = False) -> Snapshot:
        policy = policy_files.whole_state(self._policy) if self._is_on_cluster else self._policy
        return Snapshot(policy, self._unfinished, self._world_model.dynamics() if self._world_model else None)

    def start_from(self, folder: Path) -> None:
        """Loads a saved policy and freezes its observation statistics: changing them would undo what it has learnt."""
        policy_files.load_policy(self._policy, folder)
        self._returns.load_state_dict(policy_files.read_state(folder, self._device).returns)
        self._reference = Reference(self._policy) if self._loop.beta_kl else None
        self._updates_obs_stats = False

    def save(self, folder: Path) -> None:
        tensors, adam = policy_files.whole_state(self._policy), self._adam.state()  # every rank sends its shards
        if self._ranks.share.index:
            return
        policy_files.write_policy(tensors, self._policy.spaces, folder)
        model = self._world_model.state() if self._world_model else None
        state = policy_files.LearnerState(adam, self._adam.order, self._returns.state_dict(), self._unfinished, model)
        policy_files.write_state(state, folder)

    def load(self, folder: Path) -> None:
        policy_files.load_policy(self._policy, folder)
        state = policy_files.read_state(folder, self._device)
        if state.order != self._adam.order:
            raise InputError(f"{folder} has the parameters in another order. Start from it with model.init_from.")
        self._adam.load(state.adam)
        self._returns.load_state_dict(state.returns)
        self._unfinished = state.unfinished
        if self._world_model and state.world_model:
            self._world_model.load(state.world_model)

    def add_reference_and_values(self, groups: Sequence[Group], step: int) -> list[Group]:
        trajectories = [_trajectory(episode) for group in groups for episode in group if episode.is_trained]
        if not trajectories:
            return list(groups)
        rewards = iter(self._scaled([np.array(trajectory.rewards) for trajectory in trajectories]))
        values = (self._recorded_values(trajectories) or self._values(trajectories)) if self._loop.has_critic else None
        finals = self._values([_final_decision(t) for t in trajectories if t.final]) if self._loop.has_critic else None
        kls = self._kls(trajectories) if self._reference else None

        def with_signals(episode: Episode) -> Episode:
            if not episode.is_trained:
                return episode
            trajectory = _trajectory(episode)
            kl, own = (None if x is None else tuple(islice(x, len(trajectory.rewards))) for x in (kls, values))
            final = next(finals) if finals and trajectory.final else 0.0
            return replace(episode, signals=StepSignals(tuple(next(rewards).tolist()), kl, own, final))

        return [tuple(map(with_signals, group)) for group in groups]

    def _scaled(self, rewards: list[np.ndarray]) -> list[np.ndarray]:
        if not (self._loop.has_critic and self._control.scale_rewards):
            return rewards
        gamma = self._loop.advantage.options.get("gamma", 1.0)
        self._returns.add(torch.from_numpy(np.concatenate([discounted(part[::-1], gamma) for part in rewards])).float())
        spread = math.sqrt(self._returns.variance) or 1.0
        return [(part / spread).clip(-MAX_SCALED_REWARD, MAX_SCALED_REWARD) for part in rewards]

    def _values(self, trajectories: Sequence[Trajectory]) -> Iterator[float]:
        if (values := self._scorer.column(Decisions.of(trajectories), "values") if trajectories else []) is None:
            raise InputError(f"{self._loop.advantage.name} needs a critic, and this policy gives no values")
        return iter(values)

    def _recorded_values(self, trajectories: Sequence[Trajectory]) -> Iterator[float] | None:
        if not isinstance(self._policy, PretrainedPolicy):
            return None
        values = self._policy.recorded_values(torch.cat([trajectory.actions for trajectory in trajectories]))
        return None if values is None else iter(values.tolist())

    def _kls(self, trajectories: Sequence[Trajectory]) -> Iterator[float]:
        sampled = torch.cat([trajectory.logprobs for trajectory in trajectories])
        if self._reference is None or not self._has_stepped:  # Adam would amplify the rounding error of scoring again
            return iter([0.0] * len(sampled))
        with self._reference.swapped_in():
            reference = self._scorer.column(Decisions.of(trajectories), "logprobs")
        return iter((sampled.cpu() - torch.tensor(reference, dtype=sampled.dtype)).tolist())

    def update(self, groups: Sequence[Group], step: int, learning_rate: float, beta_kl: float) -> Metrics:
        collected = [episode for group in groups for episode in group]
        self._unfinished = unfinished_of(collected)
        is_cloning = self._control.is_cloning
        metrics: Metrics = {"loss": 0.0, "grad_norm": 0.0, **_NO_GAP, "updates": 0}
        if episodes := [episode for episode in collected if episode.advantages]:
            decisions = Decisions.of(list(map(_trajectory, episodes)))
            if self._updates_obs_stats and is_cloning:
                self._observe(decisions)
            kl_weight = beta_kl if self._loop.kl_mode == "loss" else 0.0
            metrics |= self._optimise(decisions, self._inputs(episodes), step, learning_rate, kl_weight)
            if self._updates_obs_stats and not is_cloning and metrics["updates"]:
                self._observe(decisions)
        trajectories = [] if is_cloning else list(map(_trajectory, collected))
        if self._world_model:
            metrics |= self._world_model.learn(trajectories, step)
        steps = sum(steps_taken([trajectory for trajectory in trajectories if not trajectory.is_imagined]))
        is_on_policy = not is_cloning and not any(episode.staleness for episode in collected)
        return metrics | ({} if is_on_policy else _NO_GAP) | {"float_bits": self._policy.float_bits, "env_steps": steps}

    def _observe(self, decisions: Decisions) -> None:
        """Frames stay where they are: a batch's may not fit the policy's device."""
        seen, device = decisions.observations.items(), self._scorer.device
        self._policy.observe({name: part if is_camera(name) else part.to(device) for name, part in seen})

    def _inputs(self, episodes: Sequence[Episode]) -> dict[str, Tensor]:
        """The loss's inputs, and `scale`: each decision's weight in the batch's loss."""

        def column(parts: Iterable[Sequence[float] | None]) -> Tensor:
            return torch.tensor(list(chain.from_iterable(part or () for part in parts)), device=self._device)

        lengths = [len(episode.advantages or ()) for episode in episodes]
        shares = divisors(self._loop, lengths, math.ceil(self._control.max_episode_steps / self._policy.chunk))
        actions = [episode.signals for episode in episodes if episode.signals]
        inputs = {
            "scale": column([1 / share] * length for share, length in zip(shares, lengths, strict=True)),
            "advantages": column(episode.advantages for episode in episodes),
            "logprobs": torch.cat([_trajectory(episode).logprobs for episode in episodes]),
        }
        if self._loop.has_critic:
            inputs |= {"old_values": column(a.values for a in actions), "returns": column(e.returns for e in episodes)}
        if self._reference:
            inputs["reference_logprobs"] = inputs["logprobs"] - column(a.kl for a in actions)
        return inputs | {"weights": inputs["advantages"]}

    def _optimise(
        self, decisions: Decisions, inputs: dict[str, Tensor], step: int, lr: float, kl_weight: float
    ) -> Metrics:
        loop, loss_fn = self._loop, total_loss(self._loop, kl_weight)
        rows = inputs["advantages"].nonzero()[:, 0]
        if needs_every_action(loop, bool(kl_weight and self._has_stepped), bool(len(rows))):
            rows = torch.arange(len(decisions.actions), device=self._device)
        if not len(rows):
            return {}
        trainer = MinibatchTrainer(self._scorer, self._adam, loop)
        metrics = trainer.run(decisions, inputs, rows, loss_fn, lr, derive_seed(self._seed, "substeps", step))
        if not (spaces := self._policy.spaces).is_discrete:  # the std of a Gaussian with that entropy
            numbers = spaces.action_size * decisions.taken[rows].sum().item() / len(rows)
            metrics["action_noise"] = math.exp((metrics["entropy"] or 0) / numbers) / math.sqrt(2 * math.pi * math.e)
        return metrics


def _trajectory(episode: Episode) -> Trajectory:
    assert episode.trajectory is not None
    return episode.trajectory


def _final_decision(trajectory: Trajectory) -> Trajectory:
    """A dummy decision at the trajectory's final observation, used only to get the bootstrap value."""
    final = {name: part[None] for name, part in (trajectory.final or {}).items()}
    return replace(trajectory, observations=final, actions=trajectory.actions[-1:], taken=trajectory.taken[-1:])


def _adam_settings(config: Config) -> AdamSettings:
    loop, control = config.loop, config.control
    critic_scale = control.critic_learning_rate and control.critic_learning_rate / loop.learning_rate
    return AdamSettings(loop.weight_decay, loop.max_grad_norm, control.adam_beta2, control.adam_eps, critic_scale)


def new_learner(spaces: Spaces, config: Config, group: ProcessGroup = SINGLE_PROCESS) -> ControlLearner:
    devices = Devices.of(config)
    policy = load_policy_on(devices.policy, config.policy, spaces, config.seed, group if config.is_sharded else None)
    return ControlLearner(policy, config, devices, group)
