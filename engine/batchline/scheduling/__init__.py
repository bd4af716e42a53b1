"""Decides what each step computes. Standard library only: no torch, and no clock."""

from batchline.scheduling.batch_scheduler import BatchScheduler
from batchline.scheduling.config import SchedulerConfig
from batchline.scheduling.policies import Policy, Queue, load_policy
from batchline.scheduling.request import Request
from batchline.scheduling.scheduler import Scheduler

__all__ = ["Policy", "Queue", "Request", "make_scheduler"]


def make_scheduler(config: SchedulerConfig, num_blocks: int, max_model_len: int) -> Scheduler:
    policy = load_policy(config.policy)(config)
    return (BatchScheduler if policy.whole_batches else Scheduler)(
        config, policy, num_blocks, max_model_len
    )
