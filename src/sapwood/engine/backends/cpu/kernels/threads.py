"""`Threads`: torch's own OpenMP threads, which the kernels share. A second pool would compete for the same cores."""

import ctypes
import os
import threading

import torch

from sapwood.system.cores import FreeCores, quota_cores


class Threads:
    """Runs a C function on as many threads as there are free cores."""

    def __init__(self) -> None:
        """LLVM's and Intel's OpenMP libraries have GNU's entry points too."""
        self._openmp = openmp = ctypes.CDLL(torch._C.__file__)
        openmp.GOMP_parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        self.barrier = bytes(ctypes.cast(openmp.GOMP_barrier, ctypes.c_void_p))
        """The address of a function that returns once all the threads have called it."""
        self._free_cores, self._has_room = FreeCores(), threading.Event()
        self._has_room.set()
        if (quota := quota_cores()) and quota < torch.get_num_threads() and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(quota)  # torch counts the host's cores

    def run(self, function: int, argument: ctypes.Array[ctypes.c_char], is_parallel: bool) -> None:
        wanted, free = torch.get_num_threads(), self._free_cores()
        if free >= wanted:
            if not self._has_room.is_set():
                self._has_room.set()
        elif self._has_room.is_set():
            self._has_room = threading.Event()
            threading.Thread(target=self._stop_spinning, args=[self._has_room], daemon=True).start()
        self._openmp.GOMP_parallel(function, argument, min(wanted, free) if is_parallel else 1, 0)

    def _stop_spinning(self, until: threading.Event) -> None:
        """Makes waiting threads sleep at once, where they would spin for milliseconds on a core that is needed.

        torch's own operations keep their number of threads, since their rounding may depend on it. GNU OpenMP reads
        its settings only as it loads, but it stops spinning while it has more threads than the machine has cores. So
        this starts a team of that many, which sleeps until this thread ends.
        """
        nothing = ctypes.cast(self._openmp.omp_get_thread_num, ctypes.c_void_p)
        self._openmp.GOMP_parallel(nothing, None, self._openmp.omp_get_num_procs(), 0)
        until.wait()
