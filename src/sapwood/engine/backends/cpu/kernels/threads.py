"""`Threads`: torch's own OpenMP threads, which the kernels share. A second pool would compete for the same cores."""

import ctypes
import os
import threading

import torch

from sapwood.system.cores import FreeCores, quota_cores


class Threads:
    def __init__(self) -> None:
        """LLVM's and Intel's OpenMP libraries have GNU's entry points too."""
        self._openmp = openmp = ctypes.CDLL(torch._C.__file__)
        openmp.GOMP_parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        self._free_cores, self._lock = FreeCores(), threading.Lock()
        self._cores_freed: threading.Event | None = None
        if (quota := quota_cores()) and quota < torch.get_num_threads() and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(quota)  # torch counts the host's cores

    def count(self) -> int:
        """How many should work now. That is never under half: on a full host, what it gave up would not come back."""
        with self._lock:
            wanted, free = torch.get_num_threads(), self._free_cores()
            if free < wanted and not self._cores_freed:
                self._cores_freed = threading.Event()
                threading.Thread(target=self._stop_spinning, args=[wanted, self._cores_freed], daemon=True).start()
            elif free >= wanted and self._cores_freed:
                self._cores_freed.set()
                self._cores_freed = None
        return min(wanted, max(free, -(-wanted // 2)))

    def run(self, function: int, argument: ctypes.Array[ctypes.c_char], is_parallel: bool) -> None:
        """Calls a C function on this thread, or on all. For a team of any other size, OpenMP would end the rest."""
        self._openmp.GOMP_parallel(function, argument, torch.get_num_threads() if is_parallel else 1, 0)

    def _stop_spinning(self, wanted: int, until: threading.Event) -> None:
        """Makes waiting threads sleep at once, where they would spin for milliseconds on a core that is needed.

        torch's own operations keep their number of threads, since their rounding may depend on it. GNU OpenMP reads
        its settings only as it loads, but it stops spinning while it has more threads than the machine has cores. So
        this starts a team of that many, which sleeps until this thread ends. A small container on a large host may not
        be allowed so many threads, and OpenMP would end the process, so there it is not tried.
        """
        if (size := self._openmp.omp_get_num_procs()) <= 2 * wanted:
            self._openmp.GOMP_parallel(ctypes.cast(self._openmp.omp_get_thread_num, ctypes.c_void_p), None, size, 0)
        until.wait()
