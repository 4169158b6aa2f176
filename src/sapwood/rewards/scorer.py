"""Runs rewards in parallel in worker processes, each call with a timeout."""

import asyncio
import logging
import pickle
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

import cloudpickle

from sapwood.config.choice import RewardChoice
from sapwood.config.sections import ScoringConfig
from sapwood.core.errors import InputError, SapwoodError
from sapwood.core.objects import saved_reference
from sapwood.core.records import Score
from sapwood.core.reward_form import unwrap_partial
from sapwood.rewards.calling import RewardCall
from sapwood.rewards.reward_process import timed_reward
from sapwood.rewards.rollout import Scored
from sapwood.rewards.weighted import combine, parts_of
from sapwood.system.deadline import own_timeout
from sapwood.system.pickling import pickle_code
from sapwood.system.source_digest import source_digest
from sapwood.system.worker_process import ChildExitedError, WorkerProcess

log = logging.getLogger(__name__)

START_SECONDS = 300.0
"""How long a worker may take to import the reward's file, which may load a model."""
QUICK_SECONDS, STUCK_SECONDS = 0.005, 2.0
"""One worker is used until a call takes over `QUICK_SECONDS`, or is still running after `STUCK_SECONDS`."""


class Scorer:
    """Scores completions with one reward. Workers start when needed, and stay until `close`."""

    def __init__(self, reward: RewardChoice, config: ScoringConfig) -> None:
        self._form, traits = reward.form, reward.traits
        if name := self._form.misleading_name:
            log.warning(
                "The reward %s is called with one completion and its whole row. To have `%s` passed by name, as TRL, "
                "verl and verifiers do, add **kwargs.",
                saved_reference(reward.name),
                name,
            )
        self._entry, self._options = reward.entry, reward.options
        self._reward, self._digest = reward, _imported_code(reward)
        self._slots, self._busy = asyncio.Semaphore(1), 0
        self._spare_slots = 0 if traits.loads_model else config.workers - 1
        self._idle: list[WorkerProcess] = []
        self._parts = parts_of(reward)
        self._part_scorers = [Scorer(part, config) for part in self._parts]
        self._pickled_reward = None if self._parts or traits.is_inline else _pickle_reward(reward)
        self._first_call_seconds = START_SECONDS if traits.loads_model else 0.0  # that call loads the model
        # Add the reward's own timeout, since code that runs too long must get 0 and not be left out of training.
        self._seconds = config.timeout_seconds + reward.options.get(traits.timeout_option or "", 0)

    async def score(self, completion: str, row: Mapping[str, Any]) -> Score:
        return (await self.score_group([(completion, row)]))[0]

    async def score_group(self, episodes: Sequence[Scored]) -> list[Score]:
        if self._parts:
            by_part = await asyncio.gather(*(scorer.score_group(episodes) for scorer in self._part_scorers))
            return [combine(self._parts, scores) for scores in zip(*by_part, strict=True)]
        if len(episodes) > 1 and self._form.kind != "group":
            return await asyncio.gather(*(self.score(*episode) for episode in episodes))
        if self._pickled_reward is None:
            return RewardCall(self._form, episodes).run(self._entry, self._options)
        with own_timeout():
            process = await self._take_slot()
            try:
                return await self._call(process, self._pickled_reward, episodes)
            finally:
                self._busy -= 1
                self._slots.release()

    async def _take_slot(self) -> WorkerProcess | None:
        """Waits for a turn. Returns an idle worker, or None if one is to be started."""
        while True:
            await self._slots.acquire()
            while self._idle and self._idle[-1].has_exited():  # no fault of the episode that comes next
                self._idle.pop().close()
            if self._idle or _imported_code(self._reward) == self._digest:
                self._busy += 1
                return self._idle.pop() if self._idle else None
            # A new worker would import the edited file. While others have the old code, this slot is given up.
            if not self._busy:
                self._slots.release()
                raise InputError(
                    f"the code of the reward {self._reward.name} was edited while the run trained. Resume to go on "
                    "with the new code."
                )

    async def _call(self, process: WorkerProcess | None, recipe: bytes, episodes: Sequence[Scored]) -> list[Score]:
        limit = self._seconds * len(episodes)
        healthy, seconds = False, limit + (0 if process else self._first_call_seconds)
        timer = asyncio.get_running_loop().call_later(STUCK_SECONDS, self._use_all_workers)
        try:
            if process is None:
                process = WorkerProcess("the reward's process", recipe)
                await process.call(None, START_SECONDS)
            scores, taken = await process.call((episodes,), seconds)
            healthy, is_quick = True, taken < QUICK_SECONDS
            return scores
        except TimeoutError:
            each = f" for each of {len(episodes)} episodes" if len(episodes) > 1 else ""
            detail = f"the reward took over {limit:g} s (scoring.timeout_seconds{each})"
            return [Score(None, failure="timeout", detail=detail)] * len(episodes)
        except ChildExitedError:
            return [Score(None, failure="error", detail="the reward's process exited or crashed")] * len(episodes)
        except SapwoodError as error:  # the worker couldn't import the reward
            return [Score(None, failure="error", detail=str(error))] * len(episodes)
        finally:
            timer.cancel()
            if not (healthy and is_quick):
                self._use_all_workers()
            if process and healthy:
                self._idle.append(process)
            elif process:
                process.close()

    def _use_all_workers(self) -> None:
        for _ in range(self._spare_slots):
            self._slots.release()
        self._spare_slots = 0

    async def close(self) -> None:
        for scorer in self._part_scorers:
            await scorer.close()
        while self._idle:
            self._idle.pop().close()


def _unimportable_module(reward: RewardChoice) -> ModuleType | None:
    """The script or notebook that defines the reward, if a worker can't import it."""
    entry = unwrap_partial(reward.entry)[0]
    if ":" in reward.name or not (module := sys.modules.get(getattr(entry, "__module__", None) or "")):
        return None
    package = module.__name__.partition(".")[0]
    return module if package == "__main__" or (package != "sapwood" and not PathFinder.find_spec(package)) else None


def _imported_code(reward: RewardChoice) -> str | None:
    """A digest of what a new worker would import. A script is sent by value, so editing it changes no worker."""
    return None if _unimportable_module(reward) else source_digest(reward.entry)


def _pickle_reward(reward: RewardChoice) -> bytes:
    """Pickles the reward for a worker: by reference if it is importable, and by value from a script or notebook."""
    function = reward.name if ":" in reward.name else reward.entry
    if module := _unimportable_module(reward):
        cloudpickle.register_pickle_by_value(module)
    try:
        return pickle_code(partial(timed_reward, function, reward.options))
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(
            f"the reward {reward.name} can't be sent to a worker process ({error}). Put it in a file of its own, and "
            "name it as file.py:function."
        ) from error
