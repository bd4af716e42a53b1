"""Every copy of a step between the host and the device. Only `Download.read` waits."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

ALIGNMENT = 4  # int32s. Triton compiles again for a tensor that does not start on 16 bytes


def upload(arrays: Sequence[NDArray[np.integer]], device: torch.device) -> list[Tensor]:
    """Flat arrays, as int32, in one copy. Send floats as `array.view(np.int32)`."""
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
    """PyTorch recycles pinned memory, but not before its copy has ended. So steps may overlap."""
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
