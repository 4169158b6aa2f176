"""Tells glibc to keep freed memory. Otherwise each large temporary is mapped afresh, at the cost of page faults."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
TRIM_BYTES = 2**31 - 1
MMAP_BYTES = 2**30


def keep_freed_memory() -> None:
    """This affects the whole process, so `train` calls it and the primitives don't."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, TRIM_BYTES)
        mallopt(_M_MMAP_THRESHOLD, MMAP_BYTES)
