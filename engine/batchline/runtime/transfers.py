"""Every copy of a step between the host and the device. Only `Download.read` waits."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

ALIGNMENT = 4  # int32s. Triton compiles again for a tensor that does not start on 16 bytes


def upload(arrays: Sequence[NDArray[np.integer]], device: torch.device) -> list[Tensor]:
    """Flat arrays, as int32, in one copy. Send floats as `array.view(np.int32)`."""
    starts = [0]
    for array in arrays:
        starts.append(starts[-1] + -(-len(array) // ALIGNMENT) * ALIGNMENT)
    staging = _host_buffer(starts[-1], pinned=device.type == "cuda")
    packed = staging.numpy()
    for start, array in zip(starts, arrays, strict=False):
        packed[start : start + len(array)] = array
    sent = staging.to(device, non_blocking=True)
    return [sent[start : start + len(array)] for start, array in zip(starts, arrays, strict=False)]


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
