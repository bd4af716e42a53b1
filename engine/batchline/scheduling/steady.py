"""Steps in which every running request decodes, and none joins, or leaves before the last.

The scheduler has no choice to make in them, so a simulation can commit many at once.
"""

from array import array
from collections.abc import Sequence
from itertools import accumulate

from batchline.scheduling.memory import KvMemory
from batchline.scheduling.request import Request
from batchline.scheduling.scheduler import Scheduler


def can_be_steady(scheduler: Scheduler) -> bool:
    """Not if anything watches single steps: a policy's hook, a window or the prefix cache."""
    hooks = scheduler.hooks
    config = scheduler.config
    is_plain = type(scheduler) is Scheduler and type(scheduler.memory) is KvMemory
    has_hooks = hooks.sets_budget or hooks.reorders or hooks.observes
    return is_plain and not (has_hooks or config.prefix_caching or config.guess_room)


def steady_steps(scheduler: Scheduler, in_flight: bool) -> int:
    """Return how many steady steps are sure to follow, unless a request arrives.

    With `in_flight`, the first of them must be the one uncommitted plan. Without, there is none.
    """
    running = scheduler.running
    if not running or (scheduler.waiting and len(running) < scheduler.config.slots):
        return 0
    for request in reversed(running):  # the youngest is the likeliest to be in its prompt
        computed = request.num_computed
        is_on_newest = computed == request.num_tokens - 1 >= request.most_computed
        if not (is_on_newest and request.output) or request.stops_at is not None:
            return 0
        if request.num_scheduled != computed + in_flight:
            return 0
    # As many are scheduled as committed, so a plan made ahead of the last one evicts nobody.
    steps = scheduler.memory.free_blocks // len(running) * scheduler.memory.block_size
    return min(steps, *[request.longest - request.num_tokens for request in running])


def schedule_steady(scheduler: Scheduler, steps: int) -> list[int]:
    """Schedule `steps` more decodes of each request, and return the blocks in use during each."""
    if not steps:
        return []
    memory = scheduler.memory
    taken = [0] * steps
    taken[0] = scheduler.pool.num_in_use
    for request in scheduler.running:
        if (spare := request.num_slots - request.num_scheduled) < steps:
            growing = range(spare, steps, memory.block_size)
            memory.add_blocks(request, len(growing))
            for step in growing:
                taken[step] += 1
        request.num_scheduled += steps
    return list(accumulate(taken))


def commit_steady(
    scheduler: Scheduler, requests: Sequence[Request], token: int, ends: "array[float]"
) -> list[Request]:
    """Give each request `token` at each of `ends`, and return those that this finishes."""
    steps = len(ends)
    tokens = [token] * steps
    finished = []
    for request in requests:
        request.output += tokens
        request.token_times += ends
        request.num_tokens += steps
        request.num_computed += steps
        if request.num_tokens == request.longest:
            scheduler.limits.finish_at_limit(request)
            scheduler.abort(request)  # it keeps its finish reason
            finished.append(request)
    return finished
