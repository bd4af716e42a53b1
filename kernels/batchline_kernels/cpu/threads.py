"""How many threads the Numba kernels use."""

import numba
import torch


def follow_torch_threads() -> int:
    """Give Numba PyTorch's thread count, so that one setting governs a whole forward pass."""
    threads: int = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(threads)
    return threads
