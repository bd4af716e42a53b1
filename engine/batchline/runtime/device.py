"""Copies between the host and the device, and readings of its memory.

Of a step's copies, only `Download.read` waits.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TypeVar

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchline.spec.memory import Memory

ALIGNMENT = 4  # int32s. Triton compiles again for a tensor that does not start on 16 bytes
T = TypeVar("T")


def upload(arrays: Sequence[NDArray[np.integer]], device: torch.device) -> list[Tensor]:
    """Send flat arrays to the device as int32, in one copy. Pass floats as `.view(np.int32)`."""
    parts: list[NDArray[np.integer]] = []
    wanted = []
    for array in arrays:
        wanted.append(len(parts))
        parts.append(array)
        if gap := -len(array) % ALIGNMENT:
            parts.append(np.zeros(gap, np.int32))
    sizes = list(map(len, parts))
    staging = _host_buffer(sum(sizes), pinned=device.type != "cpu")
    np.concatenate(parts, out=staging.numpy(), casting="unsafe")
    sent = staging.to(device, non_blocking=True).split_with_sizes(sizes)
    return [sent[index] for index in wanted]


def _host_buffer(length: int, pinned: bool) -> Tensor:
    """Return a staging buffer. PyTorch reuses it only after its copy, so steps may overlap."""
    return torch.empty(length, dtype=torch.int32, pin_memory=pinned)


class Download:
    """A copy to the host. Reading it waits for the work before it, and not for later steps."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        self._done: torch.cuda.Event | None = None
        if tensor.is_cuda:
            self._done = torch.cuda.Event()
            self._done.record()

    def read(self) -> Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._copy


def read_memory(device: torch.device, ranks: int = 1) -> Memory:
    """Return the memory that one rank may use. Ranks on a CPU share the machine's."""
    if device.type == "cuda":
        torch.cuda.empty_cache()  # what an earlier engine in this process left behind
        free, total = torch.cuda.mem_get_info(device)
        return Memory(name="the GPU", free=free, total=total, is_gpu=True)
    host = psutil.virtual_memory()
    return Memory(name="in memory", free=host.available // ranks, total=host.total, is_gpu=False)


def with_peak_bytes(call: Callable[[], T], device: torch.device) -> tuple[T, int]:
    """Return the call's result and its peak of temporary memory. A CPU needs the slow profiler."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        result = call()
        allocated = torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]
        return result, allocated["peak"] - allocated["current"]
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = call()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = sorted((event.start_ns(), event.nbytes()) for event in events)
    return result, max(accumulate(size for _, size in changes), default=0)
