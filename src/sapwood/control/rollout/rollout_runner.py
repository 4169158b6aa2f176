"""`RolloutRunner`: runs episodes in the rows of a `BatchedEnv`. A row starts the next episode as soon as it is free."""

import asyncio
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, TypeVar

import torch

from sapwood.config.control import ControlConfig
from sapwood.control.devices import Devices
from sapwood.control.envs.batched_env import BatchedEnv, Observations, Steps
from sapwood.control.envs.spaces import decode_instructions
from sapwood.control.policies.base_policy import Prediction
from sapwood.control.rollout.buffer import FRAME_SIZE, EpisodeState, GifRecorder, RolloutBuffer
from sapwood.control.rollout.start_queue import StartQueue
from sapwood.core.errors import InputError, SapwoodError
from sapwood.core.records import Episode, UnfinishedEpisode, derive_seed
from sapwood.system.progress import note_progress
from sapwood.system.watchdog import call_with_limit

Decide = Callable[[Observations], Prediction]
Result = TypeVar("Result")


class RolloutRunner:
    def __init__(self, env: BatchedEnv, config: ControlConfig, devices: Devices, timeout: float | None) -> None:
        """`timeout` is for each call of the simulator, in seconds."""
        self.env, self._config, self.device, self._policy_device = env, config, devices.rollouts, devices.policy
        self._timeout = None if env.has_own_timeout else timeout
        self._in_progress: list[UnfinishedEpisode] = []
        """The episodes that the rows are in the middle of. This is only a cache, which saves replaying them."""
        self.skips_idle_rows = False
        """Whether the policy is given only the rows that have an episode. That changes its random draws."""

    async def run(
        self,
        decide: Decide,
        starts: Iterator[tuple[int, int]],
        *,
        training: bool,
        horizon: int | None = None,
        unfinished: Sequence[UnfinishedEpisode] = (),
        gifs: int = 0,
    ) -> list[Episode]:
        """`starts` gives each episode's task and seed. It stops when all have ended, or after `horizon` decisions."""
        try:
            live = {earlier.row: EpisodeState.continuing(earlier) for earlier in await self._restore(unfinished)}
            buffer, reports_success = RolloutBuffer() if training else None, False
            seeds = {row: state.seed for row, state in live.items()}
            queue = StartQueue(starts, self.env.seeded_suite, self.env.count if horizon else None, seeds)
            continued, begun = [(state, self._instruction(row)) for row, state in live.items()], {}
            for tick in range(horizon) if horizon else count():
                if new := queue.take([row for row in range(self.env.count) if row not in live]):
                    self._set_observations(self._call(self.env.reset, {row: x.seed for row, x in new.items()}))
                for row, (number, task, seed) in new.items():
                    live[row] = EpisodeState(task, row, seed, tick, GifRecorder() if number < gifs else None)
                    begun[number] = live[row], self._instruction(row)
                if not live:
                    break
                reports_success |= self._tick(decide, live, buffer).success is not None
                live = {row: state for row, state in live.items() if not state.is_over}
                await asyncio.sleep(0)  # lets the event loop handle a cancellation
        finally:
            self.env.pause()
        for state in live.values():
            state.final = self._row(state.row)
        states = continued + [begun[number] for number in sorted(begun)]
        episodes = [replace(state.episode(buffer, reports_success), instruction=told) for state, told in states]
        self._in_progress = unfinished_of(episodes)
        return episodes

    def _tick(self, decide: Decide, live: dict[int, EpisodeState], buffer: RolloutBuffer | None) -> Steps:
        before, limit = self._observations, self._config.max_episode_steps
        _require_finite("an observation", before.get("state"), live)
        with torch.no_grad():
            prediction = self._predict(decide, before, sorted(live))
        _require_finite("the policy", prediction.actions, live)
        lengths = [0] * self.env.count
        for row, state in live.items():
            lengths[row] = min(prediction.actions.shape[1], limit - state.steps)
            if state.recorder and state.recorder.wants(len(state.rewards)):
                state.recorder.add(self._call(self.env.render, row, FRAME_SIZE))
        steps = self._step(prediction.actions, lengths)
        self._set_observations(steps.observations)
        if buffer:
            buffer.add(before, prediction, steps)
        self._update_episodes(steps, live, training=buffer is not None)
        return steps

    def _predict(self, decide: Decide, observations: Observations, rows: list[int]) -> Prediction:
        if not self.skips_idle_rows or len(rows) == self.env.count:
            return Prediction(*(part.detach() for part in decide(observations)))
        parts = decide({name: part[rows] for name, part in observations.items()})
        whole = Prediction(*(part.new_zeros(self.env.count, *part.shape[1:]) for part in parts))
        whole.actions[rows], whole.logprobs[rows] = parts
        return whole

    def _instruction(self, row: int) -> str | None:
        told = self._observations.get("instruction")
        return None if told is None else decode_instructions(told[row : row + 1])[0]

    def _step(self, actions: torch.Tensor, lengths: list[int]) -> Steps:
        note_progress()
        # Without the policy's extra columns, and a copy, since a simulator may clip them in place.
        own = actions[..., : self.env.spaces.action_size].to(self._policy_device, copy=True)
        steps = self._call(self.env.step, own, lengths)
        if not isinstance(steps, Steps):
            raise InputError(f"{type(self.env).__name__} must give a sapwood.Steps, not {type(steps).__name__}")
        return steps

    def _call(self, method: Callable[..., Result], *arguments: Any) -> Result:
        if self._timeout is None:
            return method(*arguments)
        return call_with_limit("the simulator", self._timeout, method, *arguments)

    def _update_episodes(self, steps: Steps, live: dict[int, EpisodeState], training: bool) -> None:
        columns = (steps.rewards, steps.steps, steps.terminated, steps.truncated, steps.success, steps.success_now)
        table = list(zip(*([0] * self.env.count if c is None else c.tolist() for c in columns), strict=True))
        for row, state in live.items():
            reward, taken, terminated, truncated, success, success_now = table[row]
            if taken < 1 and not (terminated or truncated):
                raise InputError(f"{type(self.env).__name__} took no step in row {row}, so its episode can never end")
            if self._config.reward == "success":  # evaluation continues, to see whether the success lasts
                reward, terminated = float(success and not state.success), terminated or (success and training)
            state.rewards.append(reward)
            state.reward += reward
            state.steps += int(taken)
            state.success, state.success_now = bool(state.success or success), bool(success_now)
            state.is_over = bool(terminated or truncated or state.steps >= self._config.max_episode_steps)
            if state.is_over and not terminated:
                state.final = self._row(row)

    def _set_observations(self, observations: Observations) -> None:
        if not (isinstance(observations, Mapping) and all(map(torch.is_tensor, observations.values()))):
            raise InputError(f"{type(self.env).__name__} must give its observations as a dict of tensors")
        expected = {name: (self.env.count, *shape) for name, shape in self.env.spaces.observations.items()}
        if (found := {name: tuple(part.shape) for name, part in observations.items()}) != expected:
            raise InputError(f"{type(self.env).__name__} gave observations of shape {found}, not {expected}")
        self._observations = {name: part.to(self.device, copy=True) for name, part in observations.items()}

    def _row(self, row: int) -> Observations:
        _require_finite("an observation", self._observations.get("state"), [row])
        return {name: part[row].clone() for name, part in self._observations.items()}

    async def _restore(self, unfinished: Sequence[UnfinishedEpisode]) -> list[UnfinishedEpisode]:
        """After an evaluation or a resume, replays these episodes' actions. Drops those that can't continue."""
        in_progress, self._in_progress = self._in_progress, []
        if list(unfinished) == in_progress:
            return in_progress
        limit = self._config.max_episode_steps
        kept = {e.row: e for e in unfinished if self.env.is_repeatable and e.row < self.env.count and e.steps < limit}
        if not kept:
            return []
        self._set_observations(self._call(self.env.reset, {row: episode.seed for row, episode in kept.items()}))
        actions = torch.zeros(self.env.count, *next(iter(kept.values())).actions.shape[1:], device=self.device)
        for tick in count():
            rows = {row for row, episode in kept.items() if tick < len(episode.actions)}
            if not rows:
                break
            for row in rows:
                actions[row] = kept[row].actions[tick]
            steps = self._step(actions, [actions.shape[1] * (row in rows) for row in range(self.env.count)])
            self._set_observations(steps.observations)
            has_ended = steps.terminated + steps.truncated
            kept = {row: episode for row, episode in kept.items() if row not in rows or not has_ended[row]}
            await asyncio.sleep(0)
        return list(kept.values())


def _require_finite(source: str, values: torch.Tensor | None, rows: Iterable[int]) -> None:
    """Rows with no episode may hold anything."""
    if values is not None and not math.isfinite(values.sum()) and not values[list(rows)].isfinite().all():
        raise SapwoodError(f"{source} holds NaN or infinity, so no further action was sent")


def unfinished_of(episodes: Sequence[Episode]) -> list[UnfinishedEpisode]:
    found = (episode.trajectory.unfinished for episode in episodes if episode.trajectory)
    return sorted(filter(None, found), key=lambda unfinished: unfinished.row)


def start_seed(held_out: bool, *parts: int | str) -> int:
    """Odd seeds are held out, so no evaluation starts where training or a demonstration did."""
    return derive_seed(*parts) % 2**30 * 2 + held_out
