"""The `env` and `reward` components ("helpers"): their workers, and the clients that a rollout worker calls."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sapwood.cluster.runtime.handle import Handle, Member
from sapwood.cluster.runtime.worker import Worker
from sapwood.cluster.worker_config import WorkerConfig
from sapwood.config.choice import EnvChoice, RewardChoice
from sapwood.config.sections import ScoringConfig
from sapwood.control.envs.batched_env import BatchedEnv, Observations
from sapwood.control.envs.driver import Arrays
from sapwood.control.envs.vector_env import RowsInfo, RowsStep, VectorEnv
from sapwood.core.errors import WorkerLostError
from sapwood.core.records import Score, Share
from sapwood.rewards.rollout import Scored
from sapwood.rewards.scorer import Scorer
from sapwood.system.deadline import own_timeout
from sapwood.system.progress import note_progress


class EnvWorker(Worker):
    _env: BatchedEnv

    def __init__(self, sent: WorkerConfig) -> None:
        self._choice = EnvChoice.parse(sent.resolve(self.code_root)["env"])

    def open(self, count: int, renders: bool, needs_camera: bool) -> None:
        """Creates `count` environments. A restarted rollout worker calls this again, so any old ones are closed."""
        self.close()
        self._env = self._choice.bind()()
        self._env.needs_camera = needs_camera
        self._env.open(count, renders)

    def describe(self) -> RowsInfo:
        return RowsInfo(self._env.spaces, self._env.count, self._env.is_repeatable, self._env.seeded_suite)

    def reset(self, seeds: Mapping[int, int]) -> Arrays:
        return _arrays(self._env.reset(seeds))

    def step(self, actions: NDArray[Any], lengths: list[int]) -> RowsStep:
        import torch

        steps = self._env.step(torch.from_numpy(actions).to(self.device), lengths)
        columns = steps.rewards, steps.steps, steps.terminated, steps.truncated, steps.success, steps.success_now
        table = np.stack([np.zeros(len(lengths)) if x is None else x.detach().cpu().double() for x in columns], 1)
        return RowsStep(_arrays(steps.observations), table, steps.success is not None)

    def render(self, row: int, size: int) -> NDArray[np.uint8]:
        return self._env.render(row, size)

    def expert_actions(self) -> NDArray[Any]:
        return self._env.expert_actions().numpy(force=True)

    def pause(self) -> None:
        self._env.pause()

    def close(self) -> None:
        if hasattr(self, "_env"):
            self._env.close()


def _arrays(observations: Observations) -> Arrays:
    return {name: (x.float() if name == "state" else x).numpy(force=True) for name, x in observations.items()}


class ClusterEnv(VectorEnv):
    """A vector env over env workers. If one is replaced, the caller updates `members` and must reset every env."""

    has_own_timeout = True

    def __init__(self, members: Sequence[Member]) -> None:
        super().__init__()
        self._members = members

    def open(self, count: int, renders: bool) -> None:
        used = min(len(self._members), count)
        sizes = (len(Share(index, used).of(range(count))) for index in range(used))
        openings = ((size, renders, self.needs_camera) for size in sizes)
        self.links = [_EnvWorkerLink(self._members, index, opening) for index, opening in enumerate(openings)]
        self.connect()

    def pause(self) -> None:
        self.call("pause", dict.fromkeys(self.links, ()))


class _EnvWorkerLink:
    """The connection to one env worker. It calls `open` on the worker, or its replacement, before the first call."""

    def __init__(self, members: Sequence[Member], index: int, opening: tuple[int, bool, bool]) -> None:
        """`opening` holds the arguments of the worker's `open`."""
        self._members, self._index, self._opening = members, index, opening
        self._opened: str | None = None

    def send(self, method: str, *arguments: Any) -> None:
        member = self._members[self._index]
        is_open = member.info.id == self._opened
        self._calls = []
        if is_open or method != "pause":  # a worker that has just been lost would be waited for twice
            self._calls = [] if is_open else [Handle([member], "open", *self._opening)]
            self._calls.append(Handle([member], method, *arguments))
            self._opened = member.info.id

    def recv(self) -> Any:
        try:
            return [None, *(call.wait()[0] for call in self._calls)][-1]
        except WorkerLostError:
            self._opened = None
            raise

    def close(self) -> None:
        """Does nothing: the worker is closed with its group."""


class RewardWorker(Worker):
    def __init__(self, sent: WorkerConfig) -> None:
        fields = sent.resolve(self.code_root)
        self._scorer = Scorer(RewardChoice.parse(fields["reward"]), ScoringConfig.parse(fields["scoring"]))

    async def score_group(self, episodes: Sequence[Scored]) -> list[Score]:
        scores = await self._scorer.score_group(episodes)
        note_progress()  # for the calls that queue behind this one
        return scores

    async def close(self) -> None:  # type: ignore[override]
        await self._scorer.close()


class RemoteScorer:
    """Sends each call to the worker with the fewest pending calls from here. The caller updates `members`."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        self._busy: Counter[str] = Counter()

    async def score(self, completion: str, row: Mapping[str, Any]) -> Score:
        return (await self.score_group([(completion, row)]))[0]

    async def score_group(self, episodes: Sequence[Scored]) -> list[Score]:
        member = min(self._members, key=lambda member: self._busy[member.info.id])
        self._busy[member.info.id] += 1
        try:
            with own_timeout():
                return (await Handle([member], "score_group", episodes))[0]
        finally:
            self._busy[member.info.id] -= 1

    async def close(self) -> None:
        """Does nothing: the workers are closed with their group."""
