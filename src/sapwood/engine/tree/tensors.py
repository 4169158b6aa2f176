"""Moves arrays and masks to a device and back, and joins tensors, without a needless wait or copy."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sapwood.core.records import Ints


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """A blocking copy would wait for a GPU's queued work. Unlike MPS, CUDA stages the array, which may then change."""
    return torch.from_numpy(array).to(device, non_blocking=device.type != "mps")


_BITS = np.array([128, 64, 32, 16, 8, 4, 2, 1], np.uint8)


def unpack_bits(bits: Tensor, width: int) -> Tensor:
    """`np.unpackbits` on a device: bytes [rows, width / 8] to a mask [rows, width]."""
    return (bits[..., None] & to_device(_BITS, bits.device)).flatten(1)[:, :width].bool()


def pack_bits(mask: Tensor) -> Tensor:
    """The inverse of `unpack_bits`."""
    octets = torch.nn.functional.pad(mask, (0, -mask.shape[1] % 8)).unflatten(1, (-1, 8))
    return (octets * to_device(_BITS, mask.device)).sum(2, dtype=torch.uint8)


def to_host(*tensors: Tensor) -> list[NDArray[Any]]:
    """Reads several tensors in one copy, and so with one wait for a GPU."""
    if tensors[0].is_cpu:
        return [x.numpy() for x in tensors]
    parts = torch.cat([x.flatten().view(torch.uint8) for x in tensors]).cpu().split([x.nbytes for x in tensors])
    kinds = (str(x.dtype).removeprefix("torch.") for x in tensors)
    return [part.numpy().view(kind).reshape(x.shape) for x, part, kind in zip(tensors, parts, kinds, strict=True)]


def move_rows(buffers: dict[Hashable, Tensor], sources: Ints, targets: Ints) -> None:
    """In each buffer, reads all the sources before it writes any target."""
    if buffers and (moved := sources != targets).any():
        device = next(iter(buffers.values())).device
        source, target = (to_device(rows[moved], device) for rows in (sources, targets))
        for buffer in buffers.values():
            buffer[target] = buffer[source]


def joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts))
