"""The share of a call's wall time in which the device ran nothing."""

import time
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import torch

Result = TypeVar("Result")


class Interval(NamedTuple):
    start_ns: int
    end_ns: int


def idle_share(work: Iterable[Interval], wall_ns: int) -> float:
    """Time in which intervals overlap, as on two streams, counts once."""
    busy_ns = 0
    covered_until = 0
    for start, end in sorted(work):
        if end > covered_until:
            busy_ns += end - max(start, covered_until)
            covered_until = end
    if not busy_ns:
        raise RuntimeError("the profiler saw no work on the device; is CUPTI available?")
    return 1 - busy_ns / wall_ns


def with_idle_share(call: Callable[[], Result], device: torch.device) -> tuple[Result, float]:
    """`call` must wait for its work. On a CPU, PyTorch's operators stand in for kernels.

    On a GPU only the device is traced, since tracing operators would slow the host.
    """
    kind = device.type.upper()
    device_type = getattr(torch.profiler.DeviceType, kind)
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as run:
        start_ns = time.perf_counter_ns()
        result = call()
        wall_ns = time.perf_counter_ns() - start_ns
    assert run.profiler is not None and run.profiler.kineto_results is not None
    work = [
        Interval(event.start_ns(), event.end_ns())
        for event in run.profiler.kineto_results.events()  # far quicker than `run.events()`
        if event.device_type() == device_type and not event.is_user_annotation()
    ]
    return result, idle_share(work, wall_ns)
