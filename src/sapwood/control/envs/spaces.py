"""`Spaces`: observation and action spaces. It needs only NumPy, since the robot's side of `remote` uses it too."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from sapwood.core.errors import InputError

if TYPE_CHECKING:
    from typing import Self  # not at run time: some simulators serve from Python 3.10

CAMERA_PREFIX = "images."
INSTRUCTION_BYTES = 512
"""An instruction is observed as this many bytes of UTF-8, padded with zeros, so that it batches like any array."""


@dataclass(frozen=True)
class Spaces:
    """An observation has a `state` of floats, cameras' frames or both, and may have an `instruction`.

    One camera is `image`, and several are `images.NAME`. An action is a flat vector.
    """

    observations: Mapping[str, tuple[int, ...]]
    """The shape of each part: (numbers,) for `state`, (height, width, channels) for a camera, and (bytes,) for
    `instruction`."""
    low: tuple[float, ...]
    high: tuple[float, ...]
    """Both bounds are included, and may be infinite."""
    is_discrete: bool = False
    is_scalar: bool = False
    """The environment takes one bare number, as for gymnasium's `Discrete`."""

    def __post_init__(self) -> None:
        ranks = {"state": 1, "instruction": 1} | dict.fromkeys(self.cameras, 3)
        is_blind = not self.cameras and "state" not in self.observations
        if is_blind or any(len(shape) != ranks.get(name) for name, shape in self.observations.items()):
            raise InputError(
                "an observation has a flat `state`, an `image` or both, with `images.NAME` for each of several "
                f"cameras and perhaps an `instruction`, not {dict(self.observations)}"
            )
        if not self.low or len(self.low) != len(self.high) or not np.less_equal(self.low, self.high).all():
            raise InputError(f"each number of an action needs a low and a high bound, not {self.low} and {self.high}")

    @property
    def action_size(self) -> int:
        return len(self.low)

    @property
    def cameras(self) -> tuple[str, ...]:
        """The names of the parts that are frames, in the environment's order."""
        return tuple(filter(is_camera, self.observations))

    def to_json(self) -> dict[str, Any]:
        """JSON has no infinity, so an open bound is null."""
        bounds = {side: [x if math.isfinite(x) else None for x in getattr(self, side)] for side in ("low", "high")}
        return asdict(self) | bounds

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Self":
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


def is_camera(name: str) -> bool:
    return name == "image" or name.startswith(CAMERA_PREFIX)


def short_name(name: str) -> str:
    """`wrist`, for `images.wrist` and for LeRobot's `observation.images.wrist`."""
    return name.removeprefix("observation.").removeprefix(CAMERA_PREFIX)


def dtype_of(name: str) -> type[np.float32] | type[np.uint8]:
    """The type of the observation's part of this name."""
    return np.float32 if name == "state" else np.uint8


def encode_instruction(text: str) -> NDArray[np.uint8]:
    if len(encoded := text.encode()) > INSTRUCTION_BYTES:
        raise InputError(f"an instruction has at most {INSTRUCTION_BYTES} bytes, and {text[:40]!r}... is longer")
    return np.frombuffer(encoded.ljust(INSTRUCTION_BYTES, b"\0"), np.uint8).copy()


def decode_instructions(rows: Any) -> list[str]:
    """The texts of `rows`, an array or tensor [rows, bytes]."""
    return [bytes(row).rstrip(b"\0").decode() for row in rows.tolist()]
