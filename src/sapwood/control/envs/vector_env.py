"""`VectorEnv`: one `BatchedEnv` over independent envs: in this process, in workers, on a cluster or on robots."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise, starmap
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from sapwood.control.envs.batched_env import BatchedEnv, Observations, Steps
from sapwood.control.envs.driver import Arrays
from sapwood.control.envs.spaces import Spaces, dtype_of
from sapwood.control.envs.task_suite import TaskSuite
from sapwood.core.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor


class RowsInfo(NamedTuple):
    spaces: Spaces
    size: int
    is_repeatable: bool
    seeded_suite: TaskSuite | None = None


class RowsStep(NamedTuple):
    """`Steps` in NumPy, so that a worker need not import torch."""

    observations: Arrays
    table: NDArray[np.float64]
    """[rows, 6]: the other fields of `Steps`, in their order."""
    reports_success: bool


class Link(Protocol):
    """A connection to some of the rows. `send` and `recv` are separate, so that several links can work at once.

    The methods are `describe`, which gives a `RowsInfo`, and those of `BatchedEnv` with arrays for tensors.
    """

    def send(self, method: str, *arguments: Any) -> None: ...

    def recv(self) -> Any: ...

    def close(self) -> None: ...


def common_spaces(found: Sequence[Spaces]) -> Spaces:
    if unlike := [spaces for spaces in found if spaces != found[0]]:
        raise InputError(f"the environments must be alike, and have {found[0]} and {unlike[0]}, or other bounds")
    return found[0]


def blank_observations(spaces: Spaces, rows: int) -> Arrays:
    return {name: np.zeros((rows, *shape), dtype_of(name)) for name, shape in spaces.observations.items()}


class VectorEnv(BatchedEnv):
    """A subclass's `open` fills `links`, and then calls `connect`."""

    def __init__(self) -> None:
        self.links: list[Link] = []

    def connect(self) -> None:
        found: list[RowsInfo] = list(self.call("describe", dict.fromkeys(self.links, ())).values())
        self.spaces, sizes = common_spaces([info.spaces for info in found]), [info.size for info in found]
        self.count, self.is_repeatable = sum(sizes), all(info.is_repeatable for info in found)
        self.seeded_suite = self.seeded_suite or found[0].seeded_suite
        self._rows = dict(zip(self.links, starmap(slice, pairwise([0, *accumulate(sizes)])), strict=True))
        self._observations = blank_observations(self.spaces, self.count)

    def call(self, method: str, arguments: Mapping[Link, Sequence[Any]]) -> dict[Link, Any]:
        for link, own in arguments.items():
            link.send(method, *own)
        return {link: link.recv() for link in arguments}

    def _observe(self, parts: Mapping[Link, Arrays]) -> Observations:
        from torch import from_numpy

        for link, observations in parts.items():
            for name, seen in self._observations.items():
                seen[self._rows[link]] = observations[name]
        return {name: from_numpy(seen.copy()) for name, seen in self._observations.items()}

    def _find(self, row: int) -> tuple[Link, int]:
        return next((link, row - rows.start) for link, rows in self._rows.items() if row < rows.stop)

    def reset(self, seeds: Mapping[int, int]) -> Observations:
        own: dict[Link, list[dict[int, int]]] = {}
        for row, seed in seeds.items():
            link, place = self._find(row)
            own.setdefault(link, [{}])[0][place] = seed
        return self._observe(self.call("reset", own))

    def step(self, actions: Tensor, lengths: list[int]) -> Steps:
        from torch import from_numpy

        chunks, table = actions.cpu().numpy(), np.zeros((self.count, 6))
        own = {link: (chunks[rows], lengths[rows]) for link, rows in self._rows.items() if any(lengths[rows])}
        steps: dict[Link, RowsStep] = self.call("step", own)
        for link, step in steps.items():
            table[self._rows[link]] = step.table
        columns = from_numpy(table).unbind(1)[: 6 if any(step.reports_success for step in steps.values()) else 4]
        return Steps(self._observe({link: step.observations for link, step in steps.items()}), *columns)

    def render(self, row: int, size: int) -> NDArray[np.uint8]:
        link, place = self._find(row)
        return self.call("render", {link: (place, size)})[link]

    def expert_actions(self) -> Tensor:
        from torch import from_numpy

        return from_numpy(np.concatenate(list(self.call("expert_actions", dict.fromkeys(self.links, ())).values())))

    def close(self) -> None:
        while self.links:
            self.links.pop().close()
