"""`EnvGroupBuilder`: which tasks are held out, and which groups of episodes each step rolls out."""

import hashlib
import inspect
import json
from array import array
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import compress, islice
from random import Random
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sapwood.config.schema import Config
from sapwood.core.errors import InputError
from sapwood.core.records import derive_seed
from sapwood.text.classes import BalancedOrder, class_hash
from sapwood.text.data.version import reading_as
from sapwood.text.envs.column_check import refuse_missing_columns
from sapwood.text.envs.env import Env, SingleTurnEnv, Task
from sapwood.text.envs.row_env import RowEnv
from sapwood.text.split import chat_hash, loose_chat_hash, split_hash
from sapwood.text.task_file import TaskFile, stable_text


@dataclass(frozen=True)
class EnvGroup:
    """One task from one start state, and a sampling seed for each episode."""

    index: int
    task: Task
    start_seed: int
    sampling_seeds: tuple[int, ...]


class EnvGroupBuilder:
    """A step's groups depend only on the seed and the step. The split depends on neither, so runs can be compared."""

    def __init__(
        self,
        env: Env,
        *,
        batch_size: int,
        group_size: int,
        seed: int = 0,
        data_version: int = 2,
        balance_classes: bool = False,
    ) -> None:
        if not isinstance(env, Env):
            raise InputError(f"an environment must be a subclass of sapwood.Env, and {type(env).__name__} is not")
        if not inspect.iscoroutinefunction(env.episode):
            raise InputError(f"{type(env).__name__}.episode must be an `async def`")
        self.env = env
        self._batch_size, self._group_size, self._seed = batch_size, group_size, seed
        self._data_version, keys = data_version, _SplitKeys(env, data_version, balance_classes)
        with reading_as(data_version):
            if isinstance(env, RowEnv) and env.can_stream:
                self.tasks: Sequence[Task] = TaskFile(keys.record(env.stream_tasks()))
            else:
                self.tasks = list(keys.record(list(env.tasks())))
        if isinstance(env, SingleTurnEnv):
            refuse_missing_columns(env.reward_choice, self.tasks)

        self.split_hashes = np.array(keys.hashes, np.uint64)
        """For each task, the hash of its normalised split key. It can be compared across runs of any `data.version`."""
        self._ranks = ranks = np.array(keys.unnormalized, np.uint64) if data_version == 1 else self.split_hashes
        self.test_file_name = env.test_source.short_name if isinstance(env, RowEnv) and env.test_source else None
        if self.test_file_name and not any(keys.declared):
            raise InputError(f"{type(env).__name__}.tasks() must keep `held_out` on the tasks of env.test_path")
        if any(side is not None for side in keys.declared):
            self._is_held_out = np.array(list(map(bool, keys.declared)))
        else:
            self._is_held_out = _lowest_share(ranks, env.holdout)
        self.training: list[int] = np.flatnonzero(~self._is_held_out).tolist()
        if not self.training:
            raise InputError(f"every task of {type(env).__name__} is held out")
        held_out = np.flatnonzero(self._is_held_out)
        self._all_held_out = held_out[np.argsort(ranks[held_out], kind="stable")]
        self.held_out: list[int] = self._all_held_out.tolist()
        """Held-out task indices in hash order, not file order, so that the first few are a fair sample."""
        self.repeated: list[int] = []
        """The tasks of a test file whose split key is also a training task's, in file order."""
        self.similar: list[int] = []
        """Its other tasks whose chat is a training task's apart from case and spacing, which may matter to the task."""
        self._loose_hashes = np.array(keys.loose, np.uint64) if keys.loose else self.split_hashes
        if self.test_file_name:
            self.leave_out_repeated()
        self._balanced = BalancedOrder(keys.classes, self.training) if balance_classes else None

    @classmethod
    def from_config(cls, config: Config) -> Self:
        loop, version = config.loop, config.data.version
        with reading_as(version):  # a constructor may read data too
            env = config.env.bind()()
        return cls(
            env,
            batch_size=loop.batch_size,
            group_size=loop.group_size,
            seed=config.seed,
            data_version=version,
            balance_classes=loop.balance_classes,
        )

    def for_warm_start(self, batch_size: int, group_size: int) -> Self:
        """The same split, in batches of another shape and in an order of their own."""
        other = copy(self)
        vars(other).update(_batch_size=batch_size, _group_size=group_size, _seed=derive_seed(self._seed, "warm start"))
        return other

    def leave_out_of_evaluation(self, hashes: ArrayLike) -> int:
        """Stops scoring the held-out tasks that have these split hashes, and counts them. They stay out of training."""
        is_left_out = np.isin(self.split_hashes[self.held_out], np.asarray(hashes, np.uint64))
        self.held_out = list(compress(self.held_out, ~is_left_out))
        return int(is_left_out.sum())

    def leave_out_repeated(self, holdout: float = 0.0) -> None:
        """Scores all of a test file's tasks but those that are also training tasks, unless that would leave none.

        `holdout` is for a run that had no test file: that share of its training file was never trained on.
        """
        trained = np.array(self.training)[~_lowest_share(self._ranks[self.training], holdout)]
        is_repeated, is_similar = (
            np.isin(hashes[self._all_held_out], hashes[trained]) for hashes in (self.split_hashes, self._loose_hashes)
        )
        self.repeated = np.sort(self._all_held_out[is_repeated]).tolist()
        self.similar = np.sort(self._all_held_out[is_similar & ~is_repeated]).tolist()
        self.held_out = (self._all_held_out if is_repeated.all() else self._all_held_out[~is_repeated]).tolist()

    def notes_on_test_file(self, max_tasks: int) -> list[str]:
        """Sentences on the test file's rows that repeat or resemble training rows, and on those past `max_tasks`."""
        if not isinstance(env := self.env, RowEnv) or not (name := self.test_file_name):
            return []
        notes, total = [], len(self._all_held_out)

        def rows_with_training_prompt(indices: list[int]) -> str:
            with reading_as(self._data_version):
                place = env.place_in_test_file(self.tasks[indices[0]])
            example = f" ({'such as ' * (len(indices) > 1)}{place})" if place else ""
            has = "have" if len(indices) > 1 else "has"
            return f"{len(indices):,} of the {total:,} rows of {name}{example} {has} the same prompt as a training row"

        if len(self.repeated) == total:
            notes += [
                f"Every row of {name} is also a training row, so its scores don't show how the model generalises."
            ]
        elif count := len(self.repeated):
            be = "are" if count > 1 else "is"
            notes += [f"{rows_with_training_prompt(self.repeated)}, and {be} left out of the scores."]
        if self.similar:
            notes += [
                f"{rows_with_training_prompt(self.similar)} apart from case or spacing. Such rows are still scored, so "
                "remove them if they are copies."
            ]
        if (scorable := len(self.held_out)) > max_tasks:
            notes += [f"Only {max_tasks:,} rows of {name} are scored. Set eval.max_tasks={scorable} to score them all."]
        return notes

    def training_groups(self, step: int, draw: int = 0) -> list[EnvGroup]:
        """Steps count from 1. Each epoch over the training tasks is reshuffled, and each `draw` has its own order."""
        seed = derive_seed(self._seed, "draw", draw) if draw else self._seed
        numbers = range((step - 1) * self._batch_size, step * self._batch_size)
        indices = self._balanced.tasks_at(numbers, seed) if self._balanced else self._tasks_at(numbers, seed)
        return [
            self._group(index, derive_seed(seed, "train", number), self._group_size)
            for number, index in zip(numbers, indices, strict=True)
        ]

    def _tasks_at(self, numbers: Iterable[int], seed: int) -> list[int]:
        count = len(self.training)
        return [self.training[_shuffled(count, derive_seed(seed, "epoch", n // count))[n % count]] for n in numbers]

    def evaluation_groups(self, max_tasks: int, samples: int) -> list[EnvGroup]:
        """The same tasks, start states and random streams at every evaluation."""
        return [self._group(i, derive_seed("eval", i), samples) for i in sorted(self.held_out[:max_tasks])]

    def _group(self, index: int, seed: int, size: int) -> EnvGroup:
        task = replace(self.tasks[index], held_out=bool(self._is_held_out[index]))
        return EnvGroup(index, task, seed, tuple(derive_seed(seed, member) for member in range(size)))

    def fingerprint(self) -> str:
        """A hash that changes when any task, or the split, does."""
        digest = hashlib.sha256(repr(self._all_held_out.tolist()).encode())
        if isinstance(self.tasks, TaskFile) and self._data_version > 1:
            digest.update(self.tasks.digest.digest())
            return digest.hexdigest()
        encode = json.JSONEncoder(default=stable_text).encode
        for task in self.tasks:
            digest.update(encode([task.messages, task.answer, dict(task.row)]).encode())
        return digest.hexdigest()


class _SplitKeys:
    """Notes what the split needs of each task as it passes, so that a large data set is gone through only once."""

    def __init__(self, env: Env, data_version: int, with_classes: bool) -> None:
        self._env, self._data_version, self._with_classes = env, data_version, with_classes
        self.hashes, self.unnormalized, self.classes = array("Q"), array("Q"), array("Q")
        self.loose = array("Q")
        """Only with a test file, and only if the split key is the chat."""
        self.declared: list[bool | None] = []

    def record(self, tasks: Iterable[Task]) -> Iterator[Task]:
        env = self._env
        is_default = getattr(env.split_key, "__func__", None) is Env.split_key
        with_loose = is_default and isinstance(env, RowEnv) and env.test_source
        refusal = f"{type(env).__name__}.tasks() must return at least one sapwood.Task, and nothing else"
        remaining = iter(tasks)
        while block := list(islice(remaining, 256)):  # a stage at a time is quicker than a task at a time
            if not all(isinstance(task, Task) for task in block):
                raise InputError(refusal)
            self.hashes.extend([chat_hash(x.messages) if is_default else split_hash(env.split_key(x)) for x in block])
            if self._data_version == 1:
                self.unnormalized.extend([derive_seed("split", env.split_key(task)) for task in block])
            if with_loose:
                self.loose.extend([loose_chat_hash(task.messages) for task in block])
            if self._with_classes:
                self.classes.extend([class_hash(task.answer) for task in block])
            self.declared += [task.held_out for task in block]
            yield from block
        if not self.hashes:
            raise InputError(refusal)


def _lowest_share(ranks: NDArray[np.uint64], share: float) -> NDArray[np.bool_]:
    """Marks that share of the distinct ranks: at least one if the share is above 0, and never all."""
    distinct = np.unique(ranks)
    count = min(max(1, round(share * len(distinct))), len(distinct) - 1) if share else 0
    return np.less(ranks, distinct[count])


@lru_cache(maxsize=16)
def _shuffled(count: int, seed: int) -> Sequence[int]:
    return array("I", Random(seed).sample(range(count), count))
