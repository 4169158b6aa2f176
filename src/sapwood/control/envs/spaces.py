"""`Spaces`: observation and action spaces. It needs only NumPy, since the robot's side of `remote` uses it too."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from sapwood.core.errors import InputError


@dataclass(frozen=True)
class Spaces:
    """An observation has a `state` of floats, an `image` of bytes, or both. An action is a flat vector."""

    observations: Mapping[str, tuple[int, ...]]
    """The shape of each part: (numbers,) for `state`, and (height, width, channels) for `image`."""
    low: tuple[float, ...]
    high: tuple[float, ...]
    """Both bounds are included, and may be infinite."""
    is_discrete: bool = False
    is_scalar: bool = False
    """The environment takes one bare number, as for gymnasium's `Discrete`."""

    def __post_init__(self) -> None:
        shapes = {name: len(shape) for name, shape in self.observations.items()}
        if not shapes or not shapes.items() <= {("state", 1), ("image", 3)}:
            raise InputError(f"an observation has a flat `state`, an `image` or both, not {dict(self.observations)}")
        if not self.low or len(self.low) != len(self.high) or not np.less_equal(self.low, self.high).all():
            raise InputError(f"each number of an action needs a low and a high bound, not {self.low} and {self.high}")

    @property
    def action_size(self) -> int:
        return len(self.low)

    def to_json(self) -> dict[str, Any]:
        """JSON has no infinity, so an open bound is null."""
        bounds = {side: [x if math.isfinite(x) else None for x in getattr(self, side)] for side in ("low", "high")}
        return asdict(self) | bounds

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        return cls(
            {name: tuple(map(int, shape)) for name, shape in fields["observations"].items()},
            tuple(-math.inf if x is None else float(x) for x in fields["low"]),
            tuple(math.inf if x is None else float(x) for x in fields["high"]),
            bool(fields.get("is_discrete")),
            bool(fields.get("is_scalar")),
        )

    def __str__(self) -> str:
        seen = " and ".join(f"{name} {list(shape)}" for name, shape in self.observations.items())
        return f"{seen}, with {self.action_size} {'discrete' if self.is_discrete else 'continuous'} actions"
