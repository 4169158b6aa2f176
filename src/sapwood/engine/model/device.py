"""Resolves a config's device and dtype names on this machine, and reads a GPU's free memory."""

from typing import Any

import torch
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode

from sapwood.core.errors import InputError, suggest

SDPA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""All but cuDNN's attention, which builds a plan for each new shape."""
CUDA_TYPES = {"cuda"}
"""Device types that take the CUDA back end, and that raise an error when out of memory."""


def is_cuda(device: torch.device) -> bool:
    return device.type in CUDA_TYPES


def free_bytes(device: torch.device) -> int:
    """What the CUDA driver has free, and what torch holds without using it."""
    free, stats = torch.cuda.mem_get_info(device)[0], torch.cuda.memory_stats_as_nested_dict(device)
    return free + stats["reserved_bytes"]["all"]["current"] - stats["allocated_bytes"]["all"]["current"]


def choose_device(name: str) -> torch.device:
    """`auto` never takes MPS, which keeps a compiled graph for each new shape. A tree's shapes rarely repeat."""
    counts = {"cuda": torch.cuda.device_count(), "cpu": 1, "mps": int(torch.backends.mps.is_available())}
    present = [kind for kind, count in counts.items() if count]
    if name in ("auto", "meta"):
        return torch.device(present[0] if name == "auto" else name)
    kind, _, index = name.partition(":")
    if not (index or "0").isdecimal() or int(index or 0) >= counts.get(kind, 0):
        raise InputError(f"this machine has no device {name!r}. It has: {', '.join(present)}.")
    return torch.device(name)


class MetaReadsZero(TorchDispatchMode):
    """Lets a model run on the meta device, which has no values, though `transformers` looks at those of its masks."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return 0 if op is torch.ops.aten._local_scalar_dense.default and args[0].is_meta else op(*args, **kwargs or {})


_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def dtype_name(dtype: torch.dtype) -> str:
    """As a config writes it."""
    return str(dtype).removeprefix("torch.")


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """bf16 only where the hardware has it: emulated, it is several times slower than fp32."""
    if name == "auto":
        fast = is_cuda(device) and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if fast else torch.float32
    if name not in _DTYPES:
        raise InputError(f"unknown dtype {name!r}. {suggest(name, ['auto', *_DTYPES])}")
    return _DTYPES[name]
