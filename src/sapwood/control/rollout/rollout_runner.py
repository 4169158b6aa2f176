"""`Player`: plays episodes in the rows of a `BatchedEnv`. A row takes the next start as soon as it is free."""

import asyncio
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count

import torch

from sapwood.config.control import ControlConfig
from sapwood.control.envs.batched_env import BatchedEnv, Observations, Steps
from sapwood.control.policies.base_policy import Prediction
from sapwood.control.rollout.buffer import FRAME_SIZE, Attempt, Film, Tape
from sapwood.core.errors import InputError, SapwoodError
from sapwood.core.records import Episode, Unfinished

Decide = Callable[[Observations], Prediction]


class Player:
    def __init__(self, env: BatchedEnv, config: ControlConfig, device: torch.device) -> None:
        self._env, self._config, self._device = env, config, device
        self._standing: list[Unfinished] = []
        """The episodes that the rows are in the middle of. Like a cache, it only saves playing them again."""

    async def play(
        self,
        decide: Decide,
        starts: Iterator[tuple[int, int]],
        *,
        training: bool,
        horizon: int | None = None,
        unfinished: Sequence[Unfinished] = (),
        films: int = 0,
    ) -> list[Episode]:
        """`starts` gives each episode's task and seed. It stops when all have ended, or after `horizon` decisions."""
        try:
            attempts = [Attempt.continuing(earlier) for earlier in await self._restore(unfinished)]
            live, tape = {attempt.row: attempt for attempt in attempts}, Tape() if training else None
            tells_success = False
            for tick in range(horizon) if horizon else count():
                free = (row for row in range(self._env.count) if row not in live)
                new = [Attempt(task, row, seed, tick) for row, (task, seed) in zip(free, starts, strict=False)]
                for attempt in new:
                    attempt.film = Film() if len(attempts) < films else None
                    attempts.append(live.setdefault(attempt.row, attempt))
                if new:
                    self._see(self._env.reset({attempt.row: attempt.seed for attempt in new}))
                if not live:
                    break
                tells_success |= self._tick(decide, live, tape).success is not None
                live = {row: attempt for row, attempt in live.items() if not attempt.is_over}
                await asyncio.sleep(0)  # a request to stop needs a turn
        finally:
            self._env.pause()
        for attempt in live.values():
            attempt.final = self._row(attempt.row)
        episodes = [attempt.episode(tape, tells_success) for attempt in attempts]
        self._standing = unfinished_of(episodes)
        return episodes

    def _tick(self, decide: Decide, live: dict[int, Attempt], tape: Tape | None) -> Steps:
        before, limit = self._seen, self._config.max_episode_steps
        _require_finite("an observation", before.get("state"), live)
        with torch.no_grad():
            prediction = Prediction(*(part.detach() for part in decide(before)))
        _require_finite("the policy", prediction.actions, live)
        lengths = [0] * self._env.count
        for row, attempt in live.items():
            lengths[row] = min(prediction.actions.shape[1], limit - attempt.steps)
            if attempt.film and attempt.film.wants(len(attempt.rewards)):
                attempt.film.add(self._env.render(row, FRAME_SIZE))
        steps = self._step(prediction.actions, lengths)
        self._see(steps.observations)
        if tape:
            tape.add(before, prediction, steps)
        self._tally(steps, live, training=tape is not None)
        return steps

    def _step(self, actions: torch.Tensor, lengths: list[int]) -> Steps:
        return self._env.step(actions[..., : self._env.spaces.action_size], lengths)  # without the policy's notes

    def _tally(self, steps: Steps, live: dict[int, Attempt], training: bool) -> None:
        columns = (steps.rewards, steps.steps, steps.terminated, steps.truncated, steps.success, steps.success_now)
        table = list(zip(*([0] * self._env.count if c is None else c.tolist() for c in columns), strict=True))
        for row, attempt in live.items():
            reward, taken, terminated, truncated, success, success_now = table[row]
            if self._config.reward == "success":  # evaluation plays on, to see whether the success lasts
                reward, terminated = float(success and not attempt.success), terminated or (success and training)
            attempt.rewards.append(reward)
            attempt.reward += reward
            attempt.steps += int(taken)
            attempt.success, attempt.success_now = bool(attempt.success or success), bool(success_now)
            attempt.is_over = bool(terminated or truncated or attempt.steps >= self._config.max_episode_steps)
            if attempt.is_over and not terminated:
                attempt.final = self._row(row)

    def _see(self, observations: Observations) -> None:
        expected = {name: (self._env.count, *shape) for name, shape in self._env.spaces.observations.items()}
        if (found := {name: tuple(part.shape) for name, part in observations.items()}) != expected:
            raise InputError(f"{type(self._env).__name__} gave observations of shape {found}, not {expected}")
        self._seen = {name: part.to(self._device, copy=True) for name, part in observations.items()}

    def _row(self, row: int) -> Observations:
        _require_finite("an observation", self._seen.get("state"), [row])
        return {name: part[row].clone() for name, part in self._seen.items()}

    async def _restore(self, unfinished: Sequence[Unfinished]) -> list[Unfinished]:
        """After an evaluation or a resume, plays these episodes' actions again. Those that can't go on are dropped."""
        standing, self._standing = self._standing, []
        if list(unfinished) == standing:
            return standing
        limit = self._config.max_episode_steps
        kept = {e.row: e for e in unfinished if self._env.is_repeatable and e.row < self._env.count and e.steps < limit}
        if not kept:
            return []
        self._see(self._env.reset({row: episode.seed for row, episode in kept.items()}))
        actions = torch.zeros(self._env.count, *next(iter(kept.values())).actions.shape[1:], device=self._device)
        for tick in count():
            rows = {row for row, episode in kept.items() if tick < len(episode.actions)}
            if not rows:
                break
            for row in rows:
                actions[row] = kept[row].actions[tick]
            steps = self._step(actions, [actions.shape[1] * (row in rows) for row in range(self._env.count)])
            self._see(steps.observations)
            kept = {
                row: e for row, e in kept.items() if row not in rows or not (steps.terminated + steps.truncated)[row]
            }
            await asyncio.sleep(0)
        return list(kept.values())


def _require_finite(source: str, values: torch.Tensor | None, rows: Iterable[int]) -> None:
    """Rows with no episode may hold anything."""
    if values is not None and not math.isfinite(values.sum()) and not values[list(rows)].isfinite().all():
        raise SapwoodError(f"{source} holds NaN or infinity, so no further action was sent")


def unfinished_of(episodes: Sequence[Episode]) -> list[Unfinished]:
    found = (episode.trajectory.unfinished for episode in episodes if episode.trajectory)
    return sorted(filter(None, found), key=lambda unfinished: unfinished.row)
