"""Which resources each process of a group gets. A resource is a GPU or a CPU slot, numbered across the nodes."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import accumulate
from typing import Literal

from sapwood.core.errors import InputError

Kind = Literal["gpu", "cpu"]
_SEGMENT = re.compile(r"(?:all|(\d{1,5})(?:-(\d{1,5}))?)(?::(\d{1,5})(?:-(\d{1,5}))?)?")


@dataclass(frozen=True)
class PlacementStrategy(ABC):
    """Uses only the nodes that have all of `labels`. `resource` defaults to GPUs, if those nodes have any."""

    _: KW_ONLY
    labels: Mapping[str, str] = field(default_factory=dict)
    resource: Kind | None = None

    @abstractmethod
    def place(self, counts: Sequence[int], kind: Kind) -> list[Sequence[int]]:
        """Returns each process's resource numbers, given how many resources each node has."""

    @staticmethod
    def parse(
        text: str, *, labels: Mapping[str, str] | None = None, resource: Kind | None = None
    ) -> "PlacementStrategy":
        """`per_node`, or segments `resources[:processes]` joined by commas. A range includes both of its ends."""
        labels = labels or {}
        if text.strip() == "per_node":
            return NodePlacement(labels=labels, resource=resource)
        parts, processes = [], 0
        for segment in "".join(text.split()).split(","):
            if not (match := _SEGMENT.fullmatch(segment)):
                raise InputError(f"can't read the placement {text!r}. Write it like 0-3, all, 0-3:0-7 or per_node.")
            resources, ranks = (_span(match[first], match[first + 1], text) for first in (1, 3))
            if ranks and ranks.start != processes:
                raise InputError(f"in the placement {text!r}, processes must be numbered from 0 with no gap")
            if resources is None and "," in text:
                raise InputError(f"in the placement {text!r}, `all` must stand alone")
            parts.append(PackedPlacement(resources, len(ranks) if ranks else None, labels=labels, resource=resource))
            processes += len(ranks or resources or ())
        if len(parts) == 1:
            return parts[0]
        return ExplicitPlacement(
            [own for part in parts for own in part.place((), "cpu")], labels=labels, resource=resource
        )


def _span(first: str | None, last: str | None, text: str) -> range | None:
    if first is None:
        return None
    if int(last or first) < int(first):
        raise InputError(f"the placement {text!r} has a range that runs backwards")
    return range(int(first), int(last or first) + 1)


@dataclass(frozen=True)
class PackedPlacement(PlacementStrategy):
    """Spreads `processes` evenly over `resources`, in order. The default is all resources, with one process on each."""

    resources: Sequence[int] | None = None
    processes: int | None = None

    def place(self, counts: Sequence[int], kind: Kind) -> list[Sequence[int]]:
        resources = range(sum(counts)) if self.resources is None else self.resources
        size, processes = len(resources), len(resources) if self.processes is None else self.processes
        if min(size, processes) < 1 or (size % processes and processes % size):
            raise InputError(f"{processes} processes can't be spread evenly over {size} resources")
        return [resources[rank * size // processes :][: max(1, size // processes)] for rank in range(processes)]


@dataclass(frozen=True)
class ExplicitPlacement(PlacementStrategy):
    """Lists the resources of each process."""

    resources: Sequence[Sequence[int]]

    def place(self, counts: Sequence[int], kind: Kind) -> list[Sequence[int]]:
        return list(self.resources)


@dataclass(frozen=True)
class NodePlacement(PlacementStrategy):
    """Splits each node among `processes`. The default is one process per GPU, or one for all of a node's CPU slots."""

    processes: int | None = None

    def place(self, counts: Sequence[int], kind: Kind) -> list[Sequence[int]]:
        processes = 1 if self.processes is None and kind == "cpu" else self.processes
        nodes = (range(stop - count, stop) for count, stop in zip(counts, accumulate(counts), strict=True))
        return [own for node in nodes for own in PackedPlacement(node, processes).place(counts, kind)]
