"""Decides what each step computes. Standard library only: no torch, and no clock."""

from batchline.scheduling.config import SchedulerConfig
from batchline.scheduling.hooks import Hooks
from batchline.scheduling.loading import load_policy
from batchline.scheduling.policies import Policy, Queue
from batchline.scheduling.request import Request
from batchline.scheduling.scheduler import Scheduler
from batchline.scheduling.state import FinishedStep, RequestView, State
from batchline.scheduling.whole_batches import WholeBatchScheduler

__all__ = ["FinishedStep", "Policy", "Queue", "Request", "RequestView", "State", "make_scheduler"]


def make_scheduler(config: SchedulerConfig, num_blocks: int, max_model_len: int) -> Scheduler:
    hooks = Hooks(load_policy(config.policy), config)
    kind = WholeBatchScheduler if hooks.policy.whole_batches else Scheduler
    return kind(config, hooks, num_blocks, max_model_len)
