"""Tensors with elements past offset 2^31, which on a CPU take up almost no memory."""

import mmap
import resource
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
from torch import Tensor

HEADROOM_BYTES = 3 * 2**30  # under any copy of such a tensor


def untouched(elements: int, like: Tensor) -> Tensor:
    """Pages that are mapped but never touched cost nothing."""
    if like.device.type != "cpu":
        return like.new_empty(elements)
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve
    memory = mmap.mmap(-1, elements * like.element_size(), flags=flags)
    return torch.frombuffer(memory, dtype=like.dtype)


@contextmanager
def refusing_copies(like: Tensor) -> Iterator[None]:
    """Code that copies a whole cache would fill the memory, so it counts as declining."""
    if like.device.type != "cpu":
        yield
        return
    limits = resource.getrlimit(resource.RLIMIT_AS)
    most = psutil.Process().memory_info().vms + HEADROOM_BYTES
    if limits[0] != resource.RLIM_INFINITY:
        most = min(most, limits[0])
    resource.setrlimit(resource.RLIMIT_AS, (most, limits[1]))
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or "allocate memory" in str(error):
            raise NotImplementedError("it copies the whole cache, which is too large") from error
        raise
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
