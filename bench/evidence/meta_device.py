"""Runs the engine's steps on the "meta" device, and counts what they ask of a GPU."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from batchline import SamplingParams
from batchline.config import EngineConfig
from batchline.runtime.backends.base import PagedLayer
from batchline.runtime.backends.triton_backend import TritonBackend
from batchline.runtime.device import Download
from batchline.runtime.executor import ModelExecutor
from batchline.scheduling import Request, make_scheduler
from batchline_kernels.verification.offline import compiled_forms
from batchline_lab.simulation.executor import zero_tokens
from harness.models import NARROW, model_folder

# These allocate or relabel memory, and launch nothing.
FREE = ("aten::empty", "aten::new_empty", "aten::_unsafe_view")
ARRIVALS_PER_STEP = [0] * 20 + [1, 1, 8]  # drawn from at random


@dataclass
class Counts:
    launches: int = 0  # Triton kernels, and PyTorch operations on the device
    uploads: int = 0
    unpinned_uploads: int = 0
    syncs: int = 0


@contextmanager
def launches_stubbed(on_launch: Callable[[], None] | None = None) -> Iterator[None]:
    """Make each Triton launch build its arguments, and then do nothing."""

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
    """Counts operations, and supplies what "meta" lacks: pinned memory and values to read."""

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


def narrow_llama(
    layers: int,
    device: str,
    num_blocks: int = 4,
    kind: type[TritonBackend] = TritonBackend,
    **settings: Any,
) -> ModelExecutor:
    """Return an executor with Llama-3-8B's heads, whose launches must be stubbed or compiled only.

    The host's work does not depend on the model's other widths, so they are tiny.
    """
    config = EngineConfig(num_blocks=num_blocks, random_weights=True, **settings)
    backend = kind(config, torch.device("meta"), torch.bfloat16)  # a GPU's tiles
    with model_folder(NARROW | {"num_hidden_layers": layers}) as folder:
        backend.device = torch.device(device)
        return ModelExecutor(folder, config, backend)


def count_compilations(steps: int = 1000) -> int:
    """Count the attention kernels that a mixed workload compiles. The interpreter must be off."""
    executor = narrow_llama(1, "meta", 8192, max_model_len=8192, chunk_size=512, max_num_seqs=64)
    (layer,) = executor.model.layers
    assert isinstance(layer, PagedLayer)
    scheduler = make_scheduler(executor.config, executor.num_blocks, executor.max_model_len)
    draw = random.Random(0)
    ids = count()
    with MetaDevice(Counts()), compiled_forms("sm_90") as forms:
        for step in range(steps):
            arrivals = draw.choice(ARRIVALS_PER_STEP)
            if arrivals == 0 and not scheduler.has_work():
                arrivals = 1
            for _ in range(arrivals):
                prompt = [0] * int(2 ** draw.uniform(0, 12))
                params = SamplingParams(max_tokens=draw.randint(1, 100))
                scheduler.add(Request(next(ids), prompt, params))
            plan = scheduler.plan(step)
            batch = executor.batches.build(plan.spans)
            qkv = torch.empty(len(batch.tokens), 48, 128, dtype=torch.bfloat16, device="meta")
            layer.attention(batch, *qkv.split([32, 8, 8], 1))
            scheduler.commit(plan, zero_tokens(plan), step)
    return len(forms)
