"""Decides what each step computes. Standard library only: no torch, and no clock."""

from collections.abc import Sequence

from batchline.scheduling.config import SchedulerConfig
from batchline.scheduling.hooks import Hooks, policy_of
from batchline.scheduling.kv_cache import KvCacheManager
from batchline.scheduling.policies import FinishedStep, Policy, Queue, RequestView, State
from batchline.scheduling.request import Request
from batchline.scheduling.scheduler import Scheduler
from batchline.scheduling.whole_batches import WholeBatchScheduler
from batchline.scheduling.windowed_kv_cache import WindowedKvCacheManager

__all__ = ["FinishedStep", "Policy", "Queue", "Request", "RequestView", "State", "make_scheduler"]


def make_scheduler(
    config: SchedulerConfig,
    num_blocks: int,
    max_model_len: int,
    windows: Sequence[int | None] = (None,),
) -> Scheduler:
    """Build the scheduler for the config's policy, with the `windows` of a `CacheLayout`."""
    hooks = Hooks(policy_of(config), config)
    kind = Scheduler
    if hooks.policy.whole_batches:
        kind = WholeBatchScheduler
        windows = [None] * len(windows)  # filler is never committed, so its window would not move
    if list(windows) == [None]:
        return kind(config, hooks, KvCacheManager(config, num_blocks), max_model_len)
    return kind(config, hooks, WindowedKvCacheManager(config, num_blocks, windows), max_model_len)
