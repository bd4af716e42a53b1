"""Decides what each step computes. Standard library only: no torch, and no clock."""

from batchline.scheduling.config import SchedulerConfig
from batchline.scheduling.policies import Policy, Queue, load_policy
from batchline.scheduling.request import Request
from batchline.scheduling.scheduler import Scheduler
from batchline.scheduling.whole_batches import WholeBatchScheduler

__all__ = ["Policy", "Queue", "Request", "make_scheduler"]


def make_scheduler(config: SchedulerConfig, num_blocks: int, max_model_len: int) -> Scheduler:
    policy = load_policy(config.policy)(config)
    kind = WholeBatchScheduler if policy.whole_batches else Scheduler
    return kind(config, policy, num_blocks, max_model_len)
