"""A stopwatch for CPUs and GPUs, and a device's measured bandwidth and matmul ceilings."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Call = Callable[[], object]
# GPU cycles in which the host queues a call: about 1 ms, or 16 for a peer with many launches.
HEAD_STARTS = (2_000_000, 32_000_000)


class Ceilings(NamedTuple):
    read_bytes_per_s: float
    copy_bytes_per_s: float  # read and written
    flops_per_s: float


class Stopwatch:
    """Times calls. On a GPU it uses device events and a cold L2, and hides the host's time."""

    def __init__(self, device: torch.device) -> None:
        self.total = 0.0
        self._flush: Tensor | None = None
        if device.type == "cuda":
            self._flush = torch.empty(2**28, dtype=torch.int8, device=device)

    def time(self, call: Call) -> float:
        if self._flush is None:
            start = time.perf_counter()
            call()
            seconds = time.perf_counter() - start
        else:
            seconds = _device_seconds(call, self._flush)
        self.total += seconds
        return seconds

    def median(self, call: Call, rounds: int = 9) -> float:
        call()
        return statistics.median(self.time(call) for _ in range(rounds))


def _device_seconds(call: Call, flush: Tensor) -> float:
    for cycles in HEAD_STARTS:
        before = torch.cuda.Event(enable_timing=True)
        after = torch.cuda.Event(enable_timing=True)
        flush.zero_()
        torch.cuda._sleep(cycles)
        before.record()
        call()
        after.record()
        device_caught_up = before.query()  # if so, it may have stood waiting for the host
        after.synchronize()
        if not device_caught_up:
            break
    return float(before.elapsed_time(after)) / 1000


def is_hopper() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


def stream_source(device: torch.device, toy: bool = False) -> Tensor:
    """Return a tensor that is far larger than any of the device's caches."""
    elements = 2**29 if device.type == "cuda" else 2**27
    return torch.ones(2**12 if toy else elements, device=device)


def measure_ceilings(device: torch.device, dtype: torch.dtype, toy: bool = False) -> Ceilings:
    stopwatch = Stopwatch(device)
    on_gpu = device.type == "cuda"
    source = stream_source(device, toy)
    target = torch.empty_like(source)
    side = 8192 if on_gpu else 1536
    if toy:
        side = 64
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    products: list[Call] = [lambda: matrix @ matrix]
    # Often much faster than the default BLAS. It has no 16-bit kernels for a CPU with only AVX2.
    if not on_gpu and dtype == torch.float32 and torch.backends.mkldnn.is_available():
        products.append(
            lambda: torch.ops.mkldnn._linear_pointwise(matrix, matrix, None, "none", [], "")
        )
    return Ceilings(
        read_bytes_per_s=source.nbytes / stopwatch.median(source.sum),
        copy_bytes_per_s=2 * source.nbytes / stopwatch.median(lambda: target.copy_(source)),
        flops_per_s=2 * side**3 / min(map(stopwatch.median, products)),
    )
