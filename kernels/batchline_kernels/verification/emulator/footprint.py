"""The sectors of global memory that a call touches, and which tensors it left uncomputed."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from batchline_kernels.verification.emulator.counts import SECTOR_BYTES

# These tell Python of a tensor's values, as a number or as a shape.
REVEALING = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class NeedsValues(Exception):
    """A branch or an address depends on what a launch left uncomputed."""

    def __init__(self, launch: int) -> None:
        self.launch = launch


class Allocation:
    """The memory of a tensor and of all its views."""

    def __init__(self, tensor: Tensor) -> None:
        self._storage = tensor.untyped_storage()  # kept, so that no other gets its address
        self.start = self._storage.data_ptr() // SECTOR_BYTES * SECTOR_BYTES
        self.end = self._storage.data_ptr() + self._storage.nbytes()
        self.read, self.written = np.zeros((2, (self.end - self.start) // SECTOR_BYTES + 1), bool)
        self.uncomputed_by: int | None = None  # the last launch that did not store its values


class Footprint(TorchDispatchMode):
    """While it is entered, it follows uncomputed values through PyTorch's operations."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._allocations: dict[int, Allocation] = {}

    def of(self, tensor: Tensor) -> Allocation:
        address = tensor.untyped_storage().data_ptr()
        if address not in self._allocations:
            self._allocations[address] = Allocation(tensor)
        return self._allocations[address]

    def distinct_bytes(self, tensors: Sequence[Tensor] | None = None) -> tuple[int, int]:
        """Return the bytes that were only read and those that were written, of these or of all."""
        chosen = self._allocations.values() if tensors is None else set(map(self.of, tensors))
        read = sum(np.count_nonzero(each.read & ~each.written) for each in chosen)
        written = sum(np.count_nonzero(each.written) for each in chosen)
        return SECTOR_BYTES * int(read), SECTOR_BYTES * int(written)

    def __torch_dispatch__(
        self,
        operation: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        launches = [
            known.uncomputed_by
            for tensor in _tensors((args, kwargs))
            if (known := self._allocations.get(tensor.untyped_storage().data_ptr()))
            and known.uncomputed_by is not None
        ]
        if launches and any(tag in REVEALING for tag in operation.tags):
            raise NeedsValues(max(launches))
        result = operation(*args, **(kwargs or {}))
        if (
            launches
            and not operation.name().startswith("aten::new_")
            and "_like" not in operation.name()
        ):
            for tensor in _tensors(result):
                self.of(tensor).uncomputed_by = max(launches)
        return result


def _tensors(tree: object) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor) and each.numel()]
