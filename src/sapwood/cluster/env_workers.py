"""The `env` component: workers that each hold some rows of the simulator, and the `BatchedEnv` that joins them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from sapwood.cluster.runtime.handle import Handle, Member
from sapwood.cluster.runtime.worker import Worker
from sapwood.cluster.worker_config import Job
from sapwood.config.choice import EnvChoice
from sapwood.control.envs.batched_env import BatchedEnv, Observations, Steps
from sapwood.control.envs.spaces import Spaces
from sapwood.core.errors import WorkerLostError
from sapwood.core.records import Share

if TYPE_CHECKING:
    from torch import Tensor


class EnvWorker(Worker):
    def __init__(self, job: Job) -> None:
        self._choice = EnvChoice.parse(job.opened(self._root)["env"])
        self._env: BatchedEnv | None = None

    def open(self, count: int, renders: bool) -> tuple[Spaces, int, bool]:
        """A rollout worker's replacement opens it again."""
        self.close()
        self._env = env = self._choice.bind()()
        env.open(count, renders)
        return env.spaces, env.count, env.is_repeatable

    def run(self, method: str, *arguments: Any) -> Any:
        return getattr(self._env, method)(*arguments)

    def close(self) -> None:
        if self._env:
            self._env.close()


class SpreadEnv(BatchedEnv):
    """`members` is changed from outside when one has been replaced, after which every row must be reset."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        self._opened: dict[str, tuple[Spaces, int, bool]] = {}

    def open(self, count: int, renders: bool) -> None:
        self._wanted, self._renders = count, renders
        self._open_new()

    def _open_new(self) -> None:
        import torch

        used = self._members[: self._wanted]
        sizes = (len(Share(index, len(used)).of(range(self._wanted))) for index in range(len(used)))
        new = {
            member.seat.id: Handle([member], "open", size, self._renders)
            for member, size in zip(used, sizes, strict=True)
            if member.seat.id not in self._opened
        }
        if not new:
            return
        self._opened |= {id: handle.wait()[0] for id, handle in new.items()}
        spaces, counts, repeatable = zip(*(self._opened[member.seat.id] for member in used), strict=True)
        self.spaces, self.count, self.is_repeatable = spaces[0], sum(counts), all(repeatable)
        self._rows = [range(stop - size, stop) for size, stop in zip(counts, accumulate(counts), strict=True)]
        self._seen = {
            name: torch.zeros(self.count, *shape, dtype=torch.uint8 if name == "image" else torch.float32)
            for name, shape in self.spaces.observations.items()
        }

    def _call(self, method: str, arguments: Mapping[range, Sequence[Any]]) -> dict[range, Any]:
        """Calls the workers of these rows, side by side."""
        handles = {
            rows: Handle([self._members[self._rows.index(rows)]], "run", method, *own)
            for rows, own in arguments.items()
        }
        try:
            return {rows: handle.wait()[0] for rows, handle in handles.items()}
        except WorkerLostError as lost:
            self._opened.pop(lost.worker, None)
            raise

    def _observe(self, parts: Mapping[range, Observations]) -> Observations:
        for rows, observations in parts.items():
            for name, seen in self._seen.items():
                seen[rows.start : rows.stop] = observations[name]
        return self._seen

    def reset(self, seeds: Mapping[int, int]) -> Observations:
        self._open_new()
        own = {rows: {row - rows.start: seeds[row] for row in rows if row in seeds} for rows in self._rows}
        return self._observe(self._call("reset", {rows: [part] for rows, part in own.items() if part}))

    def step(self, actions: Tensor, lengths: list[int]) -> Steps:
        import torch

        own = {rows: (actions[rows.start : rows.stop], lengths[rows.start : rows.stop]) for rows in self._rows}
        steps: dict[range, Steps] = self._call("step", {rows: part for rows, part in own.items() if any(part[1])})

        def column(name: str) -> Any:
            found = {rows: part for rows, taken in steps.items() if (part := getattr(taken, name)) is not None}
            return (
                torch.cat([found.get(rows, torch.zeros(len(rows))).double() for rows in self._rows]) if found else None
            )

        names = ("rewards", "steps", "terminated", "truncated", "success", "success_now")
        return Steps(self._observe({rows: taken.observations for rows, taken in steps.items()}), *map(column, names))

    def render(self, row: int, size: int) -> NDArray[Any]:
        rows = next(rows for rows in self._rows if row in rows)
        return self._call("render", {rows: (row - rows.start, size)})[rows]

    def expert_actions(self) -> Tensor:
        import torch

        return torch.cat(list(self._call("expert_actions", dict.fromkeys(self._rows, ())).values()))

    def pause(self) -> None:
        """Not one that has just been lost, which would be waited for twice."""
        pairs = zip(self._rows, self._members, strict=False)
        self._call("pause", {rows: () for rows, member in pairs if member.seat.id in self._opened})
