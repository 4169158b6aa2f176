"""Makes tensors from index arrays and from parts, without a needless wait or copy."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """A blocking copy would wait for all of a GPU's queued work. CUDA stages the array, so it may change at once."""
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


def joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts))
