"""The most memory that a call holds at once, beyond what stays allocated."""

from collections.abc import Callable
from itertools import accumulate
from typing import TypeVar

import torch

T = TypeVar("T")


def with_peak_bytes(call: Callable[[], T], device: torch.device) -> tuple[T, int]:
    """Nearly free on a GPU. On a CPU it takes the profiler, which slows the call."""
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
