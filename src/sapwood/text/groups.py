"""`EnvGroupBuilder`: which tasks are held out, and which groups of episodes each step rolls out."""

import hashlib
import inspect
import json
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import compress
from random import Random
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from sapwood.config.schema import Config
from sapwood.core.errors import InputError
from sapwood.core.records import derive_seed
from sapwood.text.envs.env import Env, Task
from sapwood.text.split import split_hash


@dataclass(frozen=True)
class EnvGroup:
    """One task from one start state, and a sampling seed for each episode."""

    index: int
    task: Task
    start_seed: int
    sampling_seeds: tuple[int, ...]


class EnvGroupBuilder:
    """A step's groups depend only on the seed and the step. The split depends on neither, so runs can be compared."""

    def __init__(self, env: Env, *, batch_size: int, group_size: int, seed: int = 0, data_version: int = 2) -> None:
        if not isinstance(env, Env):
            raise InputError(f"an environment must be a subclass of sapwood.Env, and {type(env).__name__} is not")
        if not inspect.iscoroutinefunction(env.episode):
            raise InputError(f"{type(env).__name__}.episode must be an `async def`")
        self.env = env
        self.tasks = list(env.tasks())
        if not self.tasks or not all(isinstance(task, Task) for task in self.tasks):
            raise InputError(f"{type(env).__name__}.tasks() must return at least one sapwood.Task, and nothing else")
        self._batch_size, self._group_size, self._seed = batch_size, group_size, seed

        self.split_hashes = np.fromiter(map(split_hash, map(env.split_key, self.tasks)), np.uint64)
        """For each task, the hash of its normalised split key. It can be compared across runs of any `data.version`."""
        ranks = self.split_hashes
        if data_version == 1:
            ranks = np.fromiter((derive_seed("split", env.split_key(task)) for task in self.tasks), np.uint64)
        if any(task.held_out is not None for task in self.tasks):
            self._is_held_out = np.fromiter((bool(task.held_out) for task in self.tasks), bool)
        else:
            distinct = np.unique(ranks)
            count = min(max(1, round(env.holdout * len(distinct))), len(distinct) - 1) if env.holdout else 0
            self._is_held_out = ranks < distinct[count]
        self.training: list[int] = np.flatnonzero(~self._is_held_out).tolist()
        if not self.training:
            raise InputError(f"every task of {type(env).__name__} is held out")
        held_out = np.flatnonzero(self._is_held_out)
        self._all_held_out = held_out[np.argsort(ranks[held_out], kind="stable")]
        self.held_out: list[int] = self._all_held_out.tolist()
        """Held-out task indices in hash order, not file order, so that the first few are a fair sample."""

    @classmethod
    def from_config(cls, config: Config) -> Self:
        env, loop, version = config.env.bind()(), config.loop, config.data.version
        return cls(env, batch_size=loop.batch_size, group_size=loop.group_size, seed=config.seed, data_version=version)

    def leave_out_of_evaluation(self, hashes: ArrayLike) -> int:
        """Stops scoring the held-out tasks that have these split hashes, and counts them. They stay out of training."""
        is_left_out = np.isin(self.split_hashes[self.held_out], np.asarray(hashes, np.uint64))
        self.held_out = list(compress(self.held_out, ~is_left_out))
        return int(is_left_out.sum())

    def training_groups(self, step: int, draw: int = 0) -> list[EnvGroup]:
        """Steps count from 1. Each epoch over the training tasks is reshuffled, and each `draw` has its own order."""
        seed = derive_seed(self._seed, "draw", draw) if draw else self._seed
        groups = []
        for number in range((step - 1) * self._batch_size, step * self._batch_size):
            epoch, place = divmod(number, len(self.training))
            index = self.training[_shuffled(len(self.training), derive_seed(seed, "epoch", epoch))[place]]
            groups.append(self._group(index, derive_seed(seed, "train", number), self._group_size))
        return groups

    def evaluation_groups(self, max_tasks: int, samples: int) -> list[EnvGroup]:
        """The same tasks, start states and random streams at every evaluation."""
        return [self._group(i, derive_seed("eval", i), samples) for i in sorted(self.held_out[:max_tasks])]

    def _group(self, index: int, seed: int, size: int) -> EnvGroup:
        task = replace(self.tasks[index], held_out=bool(self._is_held_out[index]))
        return EnvGroup(index, task, seed, tuple(derive_seed(seed, member) for member in range(size)))

    def fingerprint(self) -> str:
        """A hash that changes when any task, or the split, does."""
        digest = hashlib.sha256(repr(self._all_held_out.tolist()).encode())
        for task in self.tasks:
            digest.update(json.dumps([task.messages, task.answer, dict(task.row)], default=_stable).encode())
        return digest.hexdigest()


def _stable(value: object) -> str:
    """Text for a value that JSON can't encode. It must be the same in every process."""
    if isinstance(value, set | frozenset):
        return repr(sorted(map(repr, value)))
    return type(value).__name__ if " at 0x" in str(value) else str(value)


@lru_cache(maxsize=16)
def _shuffled(count: int, seed: int) -> list[int]:
    return Random(seed).sample(range(count), count)
