"""Counts what a step asks of a device that is not there. Its tensors are on the "meta" device."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from batchline.runtime.transfers import Download

# These allocate or relabel memory, and launch nothing.
FREE = ("aten::empty", "aten::new_empty", "aten::_unsafe_view")


@dataclass
class Counts:
    launches: int = 0  # Triton kernels, and PyTorch operations on the device
    uploads: int = 0
    unpinned_uploads: int = 0
    syncs: int = 0


@contextmanager
def launches_stubbed(on_launch: Callable[[], None] | None = None) -> Iterator[None]:
    """A Triton launch builds its arguments, and then does nothing."""

    def run(*_: object, **__: object) -> None:
        if on_launch:
            on_launch()

    with patch.object(JITFunction, "run", run), patch.object(InterpretedFunction, "run", run):
        yield


@contextmanager
def counting() -> Iterator[Counts]:
    counts = Counts()
    read = Download.read

    def count_launch() -> None:
        counts.launches += 1

    def count_wait(download: Download) -> Tensor:
        counts.syncs += 1
        return read(download)

    with (
        launches_stubbed(count_launch),
        patch.object(Download, "read", count_wait),
        MetaDevice(counts),
    ):
        yield counts


class MetaDevice(TorchDispatchMode):
    """It stands in for what "meta" lacks: pinned memory, and values to copy back."""

    def __init__(self, counts: Counts) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._counts = counts
        self._pinned: list[Tensor] = []

    def __torch_dispatch__(
        self,
        operation: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        keywords = dict(kwargs or {})
        if keywords.pop("pin_memory", False):
            self._pinned.append(operation(*args, **keywords))
            return self._pinned[-1]

        inputs = [each for each in tree_leaves((args, keywords)) if isinstance(each, Tensor)]
        reads_device = any(each.is_meta for each in inputs)
        if reads_device and operation is torch.ops.aten._local_scalar_dense.default:
            self._counts.syncs += 1
            return 0
        if reads_device and keywords.get("device") == torch.device("cpu"):
            self._counts.syncs += not keywords.get("non_blocking", False)
            return torch.zeros_like(inputs[0], device="cpu")

        result = operation(*args, **keywords)
        if any(isinstance(each, Tensor) and each.is_meta for each in tree_leaves(result)):
            self._count_device_work(operation, inputs)
        return result

    def _count_device_work(self, operation: Any, inputs: list[Tensor]) -> None:
        from_host = [each for each in inputs if not each.is_meta and each.ndim]
        for tensor in from_host:
            self._counts.uploads += 1
            is_pinned = any(tensor.data_ptr() == each.data_ptr() for each in self._pinned)
            self._counts.unpinned_uploads += not is_pinned
        if not (from_host or operation.is_view or operation.name().startswith(FREE)):
            self._counts.launches += 1
