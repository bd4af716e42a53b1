"""Lets a forked process use OpenMP, on which both PyTorch and Numba run their threads.

GNU OpenMP does not expect a fork: the child would wait forever for its parent's threads. So those
threads end before each fork, and each process starts its own when it next needs them.
"""

import ctypes
import os
import sys
from functools import cache

NUMBA_OPENMP = "numba.np.ufunc.omppool"
OMP_PAUSE_SOFT = 1  # keeps the settings, such as the number of threads


@cache  # once is enough
def prepare_for_forks() -> None:
    if sys.platform == "linux":  # the OpenMP of other systems looks after itself
        os.register_at_fork(before=_end_openmp_threads, after_in_child=_restart_numba)


def _end_openmp_threads() -> None:
    for name in ("torch._C", NUMBA_OPENMP):
        if module := sys.modules.get(name):
            # The symbol is looked up in the libraries that the module links.
            ctypes.CDLL(module.__file__).omp_pause_resource_all(OMP_PAUSE_SOFT)


def _restart_numba() -> None:
    """Make Numba take this child for its own process, since it would kill a forked one.

    Launching 0 threads records the process id and starts nothing.
    """
    if module := sys.modules.get(NUMBA_OPENMP):
        ctypes.CFUNCTYPE(None, ctypes.c_int)(module.launch_threads)(0)
