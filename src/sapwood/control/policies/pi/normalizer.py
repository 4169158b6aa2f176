"""`Normalizer`: LeRobot's scaling of a state or an action by a data set's statistics."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from sapwood.core.errors import InputError

_STATISTICS = {
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
}


class Normalizer(nn.Module):
    """It rounds as LeRobot does, since the last bit of π0.5's state can decide a token of its prompt."""

    offset: Tensor
    spread: Tensor

    def __init__(self, key: str, mode: str | None, statistics: Mapping[str, Tensor], eps: float) -> None:
        """`statistics` are named `KEY.mean` and so on. With none for `key`, nothing is scaled, as in LeRobot."""
        super().__init__()
        if mode not in (None, "IDENTITY", *_STATISTICS):
            raise InputError(f"the checkpoint normalises {key} by {mode}, which Sapwood doesn't implement")
        self.statistics = {name: x for name, x in statistics.items() if name.rpartition(".")[0] == key}
        self.lacks_statistics = mode in _STATISTICS and not self.statistics
        self.mode, self._eps = mode if mode in _STATISTICS and self.statistics else None, eps
        self.size: int | None = None
        if self.mode is None:
            return
        names = [f"{key}.{name}" for name in _STATISTICS[self.mode]]
        if missing := [name for name in names if name not in statistics]:
            raise InputError(f"the checkpoint normalises {key} by {mode}, and the statistics lack {missing[0]}")
        first, second = (statistics[name].float().flatten().clone() for name in names)
        if first.shape != second.shape or not (first + second).isfinite().all():
            raise InputError(f"the statistics {' and '.join(names)} must be finite, and of one size")
        self.size = len(first)
        spread = second if mode == "MEAN_STD" else torch.where(second == first, eps, second - first)
        self.register_buffer("offset", first, persistent=False)
        self.register_buffer("spread", spread, persistent=False)

    def forward(self, numbers: Tensor) -> Tensor:
        if self.mode is None:
            return numbers
        if self.mode == "MEAN_STD":
            return (numbers - self.offset) / (self.spread + self._eps)
        return 2 * (numbers - self.offset) / self.spread - 1

    def inverse(self, numbers: Tensor) -> Tensor:
        if self.mode is None:
            return numbers
        return (numbers if self.mode == "MEAN_STD" else (numbers + 1) / 2) * self.spread + self.offset
