"""The memory that a launch may touch: its tensors, in place, and one program's shared memory."""

import ctypes

import numpy as np
from torch import Tensor

from batchline_kernels.verification.emulator.ptx import KernelFault
from batchline_kernels.verification.emulator.registers import SHARED_BASE, Array

# A pointer's unused top bits say which argument it came from, so an access that strays into a
# neighbouring tensor is caught too.
TAG_SHIFT = 48


class Extent:
    """The bytes of a tensor. The gaps of a strided view are outside it."""

    def __init__(self, tensor: Tensor) -> None:
        self.start = tensor.data_ptr()
        self._run = tensor.element_size() if tensor.numel() else 0  # bytes with no gap in them
        self._axes: list[tuple[int, int]] = []  # the others' stride and size, outermost first
        for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            stride *= tensor.element_size()
            if stride <= self._run and not self._axes:
                self._run += stride * (size - 1) if self._run else 0
            elif size > 1:
                self._axes.insert(0, (stride, size))
        self.end = self.start + self._run + sum(stride * (size - 1) for stride, size in self._axes)

    def holds(self, addresses: Array, width: int) -> Array:
        rest = addresses - self.start
        for stride, size in self._axes:
            rest = rest - np.clip(rest // stride, 0, size - 1) * stride
        inside: Array = (rest >= 0) & (rest + width <= self._run)
        return inside


class Memory:
    """Checks the alignment and bounds of each access, and maps it to a NumPy view."""

    def __init__(self, tensors: list[tuple[str, Tensor]], shared_bytes: int) -> None:
        self._names = [name for name, _ in tensors]
        self.extents = [Extent(tensor) for _, tensor in tensors]
        self._shared = np.zeros(SHARED_BASE + shared_bytes, np.uint8)
        # One window onto this process's memory covers all the tensors. Only checked addresses
        # go through it.
        spans = [(each.start, each.end) for each in self.extents if each.start] or [(0, 0)]
        self._origin = min(start for start, _ in spans) // 16 * 16
        size = max(end for _, end in spans) - self._origin
        self._global = np.asarray((ctypes.c_uint8 * size).from_address(self._origin))

    def locate(self, pointers: Array, width: int, shared: bool) -> Array:
        """Return the address of each access of `width` bytes, or fail if one is not allowed."""
        if (pointers % width).any():
            stray = (pointers % width).max()
            raise KernelFault(f"misaligned access: {width} bytes, {stray} past a multiple of that")
        if shared:
            if pointers.min() < SHARED_BASE or pointers.max() + width > len(self._shared):
                raise KernelFault("access outside its shared memory")
            return pointers
        tags = pointers >> TAG_SHIFT
        addresses: Array = pointers & (2**TAG_SHIFT - 1)
        for tag in set(tags.tolist()):
            self._check_bounds(addresses[tags == tag], width, index=tag - 1)
        return addresses

    def rows(self, addresses: Array, width: int, shared: bool) -> tuple[Array, Array]:
        """Return the memory as rows of `width` bytes, and the row at each address."""
        memory, origin = (self._shared, 0) if shared else (self._global, self._origin)
        whole_rows = memory[: len(memory) // width * width].reshape(-1, width)
        return whole_rows, (addresses - origin) // width

    def _check_bounds(self, addresses: Array, width: int, index: int) -> None:
        if index not in range(len(self.extents)):  # such as a pointer that was kept in a tensor
            if not np.any([each.holds(addresses, width) for each in self.extents], axis=0).all():
                raise KernelFault("access outside every tensor that the launch was given")
            return
        extent = self.extents[index]
        inside = extent.holds(addresses, width)
        if not inside.all():
            offset = addresses[~inside][0] - extent.start
            raise KernelFault(
                f"access outside its tensor: {width} bytes at byte {offset} "
                f"of `{self._names[index]}`, which spans {extent.end - extent.start}"
            )
