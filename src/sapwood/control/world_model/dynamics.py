"""`WorldModel`: keeps the real transitions, and fits an ensemble to them, as in Kurutach et al. 2018, "ME-TRPO"."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from sapwood.config.control import WorldModelConfig
from sapwood.control.optimizer import AdamSettings, FlatAdam
from sapwood.control.policies.base_policy import BasePolicy
from sapwood.control.rollout.buffer import steps_taken
from sapwood.control.world_model.ensemble import Ensemble, LearntDynamics, Transitions, inputs_of
from sapwood.core.errors import InputError
from sapwood.core.records import Metrics, Trajectory, derive_seed
from sapwood.engine.parallel.process_group import SINGLE_PROCESS

MINIBATCH = 128
MAX_GRAD_NORM = 1.0


class WorldModel:
    def __init__(self, config: WorldModelConfig, policy: BasePolicy, seed: int, device: torch.device) -> None:
        if list(policy.spaces.observations) != ["state"]:
            raise InputError(f"control.world_model predicts only a state, and the environment gives {policy.spaces}")
        self._config, self._spaces, self._seed, self._device = config, policy.spaces, seed, device
        generator = torch.Generator().manual_seed(derive_seed(seed, "world model"))
        self._ensemble = Ensemble(policy.spaces, policy.chunk, config.members, config.hidden, generator).to(device)
        self._adam = FlatAdam(self._ensemble, AdamSettings(0.0, MAX_GRAD_NORM), SINGLE_PROCESS)
        self._data: Transitions | None = None
        self._longest = 0

    def dynamics(self) -> LearntDynamics | None:
        if self._data is None:
            return None
        states = self._data.inputs[:, : self._spaces.observations["state"][0]]
        seen = torch.cat([states, self._data.outcomes[:, -1:]], dim=1)
        return LearntDynamics(self._ensemble, self._spaces, seen, self._config.rollout_steps or self._longest)

    def learn(self, trajectories: Sequence[Trajectory], step: int) -> Metrics:
        """Refits the ensemble if any trajectory is real rather than imagined."""
        imagined = [trajectory for trajectory in trajectories if trajectory.is_imagined]
        steps = sum(steps_taken(imagined))
        reward = sum(sum(trajectory.rewards) for trajectory in imagined) / steps if steps else None
        metrics: Metrics = {"imagined_steps": steps, "imagined_step_reward": reward, "model_error": None}
        real = [trajectory for trajectory in trajectories if not trajectory.is_imagined]
        if not (parts := [part for part in map(self._transitions, real) if part.outcomes.isfinite().all()]):
            return metrics
        new = _concatenate(parts)
        if self._data is not None:
            with torch.no_grad():
                unseen = Transitions(*(x.expand(self._config.members, *x.shape) for x in new))
                metrics["model_error"] = self._ensemble.errors(unseen)[0].item()
        data = new if self._data is None else _concatenate([self._data, new])
        self._data = Transitions(*(x[-self._config.max_transitions :].clone() for x in data))
        self._longest = max(self._longest, *steps_taken(real))
        self._ensemble.inputs.add(new.inputs)
        self._ensemble.outcomes.add(new.outcomes)
        norms = self._fit(self._data, torch.Generator().manual_seed(derive_seed(self._seed, "world model", step)))
        return metrics if math.isfinite(sum(norms)) else metrics | {"grad_norm": None}

    def _transitions(self, trajectory: Trajectory) -> Transitions:
        states, lengths = trajectory.observations["state"], trajectory.taken.sum(1)
        ended, last = states.new_zeros(len(states)), trajectory.final["state"] if trajectory.final else states[-1]
        if not trajectory.final:  # terminated: the executed chunk length would leak the label
            ended[-1], lengths[-1] = 1, trajectory.taken.shape[1]
        changes = torch.cat([states[1:], last[None]]) - states
        outcomes = torch.cat([changes, states.new_tensor(trajectory.rewards)[:, None]], dim=1)
        return Transitions(inputs_of(states, trajectory.actions, lengths, self._spaces), outcomes, ended)

    def _fit(self, data: Transitions, generator: torch.Generator) -> list[float]:
        """Each member draws its own minibatches. Returns the gradients' norms."""
        config, norms = self._config, []
        for update in range(config.updates):
            rows = torch.randint(len(data.inputs), (config.members, MINIBATCH), generator=generator).to(self._device)
            outcomes, endings = self._ensemble.errors(Transitions(*(x[rows] for x in data)))
            self._adam.accumulate(outcomes + endings)
            norms.append(self._adam.step(config.learning_rate * (1 - update / config.updates)))
        return norms

    def state(self) -> dict[str, Any] | None:
        if self._data is None:
            return None
        weights, data = self._ensemble.state_dict(), list(self._data)
        return {"weights": weights, "adam": self._adam.state(), "data": data, "longest": self._longest}

    def load(self, state: dict[str, Any]) -> None:
        try:
            self._ensemble.load_state_dict(state["weights"])
        except RuntimeError:
            raise InputError("control.world_model.members and hidden can't change within a run") from None
        self._adam.load(state["adam"])
        self._data, self._longest = Transitions(*(x.to(self._device) for x in state["data"])), state["longest"]


def _concatenate(parts: Sequence[Transitions]) -> Transitions:
    return Transitions(*map(torch.cat, zip(*parts, strict=True)))
