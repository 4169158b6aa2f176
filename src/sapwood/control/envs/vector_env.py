"""A `BatchedEnv` made of separate environments, each behind a `Link`: in this process, in a worker or on a network."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from sapwood.control.envs.batched_env import BatchedEnv, Observations, Steps
from sapwood.control.envs.driver import Arrays, Outcome
from sapwood.core.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from sapwood.control.envs.spaces import Spaces


class Link(Protocol):
    """Calls a method of some `Driver`s. Asking and hearing are apart, so that several links can work at once."""

    size: int

    def ask(self, method: str, arguments: Mapping[int, Any]) -> None:
        """One argument for each driver that is to be called."""

    def hear(self) -> Sequence[Any]: ...

    def close(self) -> None: ...


class LinkedRows(BatchedEnv):
    def __init__(self) -> None:
        self._links: list[Link] = []

    def _connect(self) -> None:
        """Call it once `_links` is filled."""
        self._places = [(link, place) for link in self._links for place in range(link.size)]
        self.count = len(self._places)
        found: list[Spaces] = list(self._call("describe", dict.fromkeys(range(self.count))).values())
        if unlike := [spaces for spaces in found if spaces != found[0]]:
            raise InputError(f"the environments must be alike, and have {found[0]} and {unlike[0]}, or other bounds")
        self.spaces = found[0]
        self._seen: Arrays = {
            name: np.zeros((self.count, *shape), np.uint8 if name == "image" else np.float32)
            for name, shape in self.spaces.observations.items()
        }

    def _call(self, method: str, arguments: Mapping[int, Any]) -> dict[int, Any]:
        rows: dict[Link, list[int]] = {}
        for row in arguments:
            rows.setdefault(self._places[row][0], []).append(row)
        for link, own in rows.items():
            link.ask(method, {self._places[row][1]: arguments[row] for row in own})
        return {row: result for link, own in rows.items() for row, result in zip(own, link.hear(), strict=True)}

    def _observe(self, observations: Mapping[int, Arrays]) -> Observations:
        from torch import from_numpy

        for row, observation in observations.items():
            for name, part in self._seen.items():
                part[row] = observation[name]
        return {name: from_numpy(part.copy()) for name, part in self._seen.items()}

    def reset(self, seeds: Mapping[int, int]) -> Observations:
        return self._observe(self._call("reset", seeds))

    def step(self, actions: Tensor, lengths: list[int]) -> Steps:
        from torch import from_numpy

        chunks = actions.cpu().numpy()
        results: dict[int, Outcome] = self._call("step", {row: chunks[row, :n] for row, n in enumerate(lengths) if n})
        table = np.zeros((self.count, 6))
        table[list(results)] = [[value or 0 for value in outcome[1:]] for outcome in results.values()]
        rewards, steps, terminated, truncated, success, success_now = from_numpy(table).unbind(1)
        is_told = any(outcome.success is not None for outcome in results.values())
        observations = self._observe({row: outcome.observation for row, outcome in results.items()})
        return Steps(observations, rewards, steps, terminated, truncated, *([success, success_now] if is_told else []))

    def render(self, row: int, size: int) -> NDArray[np.uint8]:
        return self._call("render", {row: size})[row]

    def close(self) -> None:
        while self._links:
            self._links.pop().close()
