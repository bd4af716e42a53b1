"""How evenly a traced call loads a GPU's SMs. A count, not a timing."""

import heapq

from batchline_kernels.verification.tracer import Trace

H100_SMS = 132


def bytes_moved(trace: Trace) -> int:
    return trace.total("loaded") + trace.total("stored")


def balance(trace: Trace, sms: int = H100_SMS) -> float:
    """Mean work per SM over the busiest SM's, when programs take the first free SM in launch order.

    A program costs the bytes it moves, and a launch starts when the one before it has ended.
    """
    makespan = 0
    for launch in trace.launches:
        free_at = [0] * sms
        # A GPU starts programs with the grid's first axis changing fastest.
        for program in sorted(launch.programs, key=lambda ids: ids[::-1]):
            work = launch.programs[program]
            heapq.heapreplace(free_at, free_at[0] + work.loaded + work.stored)
        makespan += max(free_at)
    return bytes_moved(trace) / sms / makespan
