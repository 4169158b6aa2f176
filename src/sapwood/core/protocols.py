"""The interfaces between layers: collector and learner for the loop, sampler and scoring for an episode."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, Protocol, TypeVar

from sapwood.core.records import Group, Metrics, Sample, SamplingParams, Score, Watcher
from sapwood.core.traits import Bounds

Snapshot_co = TypeVar("Snapshot_co", covariant=True)
Snapshot_contra = TypeVar("Snapshot_contra", contravariant=True)


class Sampler(Protocol):
    """Completes token ids from one frozen version of the weights."""

    @property
    def version(self) -> int: ...

    @property
    def model_name(self) -> str: ...

    def submit(
        self, prompt: Sequence[int], params: SamplingParams, watcher: Watcher | None = None
    ) -> asyncio.Future[Sample]:
        """Queues a request at once, so the order of calls is the order of the batch."""

    async def compute_logprobs(self, prompt: Sequence[int]) -> list[float | None]:
        """Each token's log-prob given those before it. The first has none."""

    def clear_cache(self) -> None:
        """Evicts every KV cache entry that no request is using."""


class Scoring(Protocol):
    """Runs a reward function."""

    async def score(self, completion: str, row: Mapping[str, Any]) -> Score: ...

    async def score_group(self, episodes: Sequence[tuple[str, Mapping[str, Any]]]) -> list[Score]:
        """Scores one task's completions, each with its row. A reward that takes a group gets them in one call."""

    async def close(self) -> None: ...


class Collector(Protocol[Snapshot_contra]):
    """Collects rollouts. The result depends only on the arguments."""

    async def collect(self, policy: Snapshot_contra | None, step: int, draw: int) -> list[Group]:
        """A batch of training groups. A step may ask for further ones, with `draw` counting up from 0.

        There is no `policy` in a warm start that samples nothing from it.
        """

    async def evaluate(self, policy: Snapshot_contra) -> list[Group]:
        """Rolls out the held-out tasks, of which there may be none."""


class Learner(Protocol[Snapshot_co]):
    """Owns the weights and the optimizer."""

    def snapshot(self, for_update: bool = False) -> Snapshot_co:
        """`for_update` is a hint that the next update will train on what this snapshot samples."""

    def add_reference_and_values(self, groups: Sequence[Group], step: int) -> list[Group]:
        """Returns `groups` with `signals` (rewards, KL and values) set on each episode that will be trained on."""

    def update(self, groups: Sequence[Group], step: int, learning_rate: float, beta_kl: float) -> Metrics:
        """Learns from the episodes that have advantages."""

    def start_from(self, folder: Path) -> None:
        """Takes a checkpoint's weights as the start of training, and as the KL reference."""

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...


class Setup(Protocol):
    """Builds the collector and learner for a config's environment and model. The constructor loads no model."""

    held_out_tasks: int
    reward_bounds: Bounds | None

    def fingerprint(self) -> str:
        """A hash that changes when the tasks do."""

    def held_out_fingerprint(self) -> str:
        """A hash of the tasks that an evaluation scores, to tell whether two runs scored the same ones."""

    def task_hashes(self, groups: Sequence[Group]) -> Iterable[int]:
        """Hashes by which any run can recognise these groups' tasks."""

    def leave_out(self, trained: Set[int]) -> int:
        """Counts the held-out tasks with these hashes, and stops scoring them unless that would leave none."""

    def notes_on_test_file(self) -> list[str]:
        """Sentences on the rows of `env.test_path` that are not scored, or that are also training rows."""

    async def open(self) -> Collector[Any]:
        """Starts the environment and loads the model."""

    def new_learner(self) -> Learner[Any]:
        """A learner with the starting weights. Call `open` first."""

    async def best_constant_reward(self) -> float | None:
        """The best mean reward of one fixed reply on the held-out tasks, or None if replies can't be enumerated."""

    async def close(self) -> None:
        """Called even if `open` failed."""
