"""The machine's memory, and process-wide settings of the memory allocator and of kernel caches."""

import ctypes
import os
import platform
import resource

import psutil

from sapwood.core.errors import InputError
from sapwood.system.cgroups import memory_left, memory_limits

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
TRIM_BYTES = 2**31 - 1
MMAP_BYTES = 2**30
LEAN_MMAP_BYTES = 2**17
LIMIT_VARIABLE = "SAPWOOD_MEMORY_GB"
REUSE_LIMIT_FILE = "memory.json"
"""In a run folder, what the run chose to give to the sampler's activations."""


def machine_bytes() -> int:
    """The machine's memory, or its container's limit if that is lower."""
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *memory_limits()])


def available_bytes() -> int:
    """What this process could still take, within every limit that is set on it."""
    try:
        limit = int(min(float(os.environ.get(LIMIT_VARIABLE) or "inf") * 1e9, machine_bytes()))
    except ValueError:
        raise InputError(f"{LIMIT_VARIABLE} must be a number, not {os.environ[LIMIT_VARIABLE]!r}") from None
    own, (addresses, _) = psutil.Process().memory_info(), resource.getrlimit(resource.RLIMIT_AS)
    unmapped = [] if addresses == resource.RLIM_INFINITY else [addresses - own.vms]
    return min(psutil.virtual_memory().available, limit - own.rss, *memory_left(), *unmapped)


def keep_freed_memory() -> None:
    """Avoids page faults on large temporaries. The process then never shrinks, so `Model` itself doesn't call this."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, TRIM_BYTES)
        mallopt(_M_MMAP_THRESHOLD, MMAP_BYTES)


def return_freed_memory() -> None:
    """For 4-bit or sharded weights. The matrices that each pass unpacks or gathers would fragment the heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, LEAN_MMAP_BYTES)


def bound_kernel_caches() -> None:
    """oneDNN and torch each keep kernels for 1,024 shapes. Prefix trees rarely repeat a shape, and stale kernels
    fragment the heap by hundreds of MB. The limits are read at the first matmul.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")
