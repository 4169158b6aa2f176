"""Runs rewards side by side in child processes. Only a process can be stopped whatever it is doing."""

import asyncio
import os
import pickle
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Mapping
from contextlib import suppress
from importlib.machinery import PathFinder
from typing import Any

import cloudpickle

from sapwood.config.choice import RewardChoice
from sapwood.config.sections import ScoringConfig
from sapwood.core.errors import InputError
from sapwood.core.records import Score
from sapwood.rewards import reward_process as worker
from sapwood.rewards.traits import INLINE, ONE_WORKER, own_seconds
from sapwood.rewards.weighted import combine

START_SECONDS = 300.0
"""How long a worker may take to import the reward's file, which may load a model."""
QUICK_SECONDS, STUCK_SECONDS = 0.005, 2.0
"""One worker does for a reward whose calls are all quick. The others start when one is not, or has not come back."""


class Scorer:
    """Scores completions with one reward. Workers start when needed, and stay until `close`."""

    def __init__(self, reward: RewardChoice, config: ScoringConfig) -> None:
        self._config = config
        self._function = reward.bind()
        self._places = asyncio.Semaphore(1)
        self._spare = 0 if reward.name in ONE_WORKER else config.workers - 1
        self._idle: list[Process] = []
        self._parts = reward.options["parts"] if reward.name == "weighted" else []
        self._part_scorers = [Scorer(part, config) for part in self._parts]
        self._recipe = None if self._parts or reward.name in INLINE else _recipe(reward)
        self._first_call_seconds = START_SECONDS if reward.name in ONE_WORKER else 0.0  # it loads its model then
        self._seconds = config.timeout_seconds + own_seconds(reward)

    async def score(self, completion: str, row: Mapping[str, Any]) -> Score:
        if self._parts:
            scores = await asyncio.gather(*(scorer.score(completion, row) for scorer in self._part_scorers))
            return combine(self._parts, scores)
        if self._recipe is None:
            return Score.of(self._function(completion, row))
        async with self._places:
            process = self._idle.pop() if self._idle else None
            healthy, seconds = False, self._seconds + (0 if process else self._first_call_seconds)
            timer = asyncio.get_running_loop().call_later(STUCK_SECONDS, self._use_all_workers)
            try:
                if process is None:
                    process = await _spawn()
                    settings = pickle.dumps(sys.path)
                    if failure := (await _exchange(process, [settings, self._recipe], START_SECONDS))[0]:
                        return failure
                score, taken = await _exchange(process, [pickle.dumps((completion, row, seconds))], seconds)
                healthy, is_quick = True, taken < QUICK_SECONDS
                return score
            except TimeoutError:
                detail = f"the reward took over {self._seconds:g} s (scoring.timeout_seconds)"
                return Score(None, failure="timeout", detail=detail)
            except (asyncio.IncompleteReadError, ConnectionError):
                return Score(None, failure="error", detail="the reward's process exited or crashed")
            finally:
                timer.cancel()
                if not (healthy and is_quick):
                    self._use_all_workers()
                if process and healthy:
                    self._idle.append(process)
                elif process:
                    await _kill(process)

    def _use_all_workers(self) -> None:
        for _ in range(self._spare):
            self._places.release()
        self._spare = 0

    async def close(self) -> None:
        for scorer in self._part_scorers:
            await scorer.close()
        while self._idle:
            await _kill(self._idle.pop())


def _recipe(reward: RewardChoice) -> bytes:
    """Each worker imports the reward afresh where it can. One from a script or a notebook is sent by value."""
    function = reward.name if ":" in reward.name else reward.entry
    module = sys.modules.get(getattr(function, "__module__", ""))
    package = module.__name__.partition(".")[0] if module else "sapwood"
    if package != "sapwood" and PathFinder.find_spec(package) is None:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps((function, reward.options))
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(
            f"the reward {reward.name} can't be sent to a worker process ({error}). Put it in a file of its own, and "
            "name it as file.py:function."
        ) from error


async def _spawn() -> Process:
    # In a session of its own, it misses the terminal's Ctrl-C, and can be killed with any children it has.
    return await asyncio.create_subprocess_exec(
        sys.executable, "-u", "-P", "-m", worker.__name__, stdin=PIPE, stdout=PIPE, start_new_session=True
    )


async def _exchange(process: Process, payloads: list[bytes], seconds: float) -> Any:
    assert process.stdin is not None and process.stdout is not None
    async with asyncio.timeout(seconds):
        process.stdin.writelines(map(worker.frame, payloads))
        await process.stdin.drain()
        size = int.from_bytes(await process.stdout.readexactly(worker.HEADER_BYTES), "big")
        return pickle.loads(await process.stdout.readexactly(size))


async def _kill(process: Process) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    await process.wait()
