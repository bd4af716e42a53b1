"""Time to plan and commit a step of 256 decodes, with a short queue and a very long one."""

import statistics
import sys
import time

from batchline import SamplingParams
from batchline.scheduling import Request, make_scheduler
from batchline.scheduling.config import SchedulerConfig
from batchline.scheduling.scheduler import Scheduler
from helpers.findings import Finding, report

RUNNING, STEPS, QUEUES = 256, 1000, (1_000, 100_000)


def decoding_scheduler(waiting: int) -> Scheduler:
    scheduler = make_scheduler(
        SchedulerConfig(chunk_size=None, max_num_seqs=RUNNING), 100_000, 8192
    )
    prompts, params = (
        [[1] * (500 + extra) for extra in range(16)],
        SamplingParams(max_tokens=2 * STEPS),
    )
    for index in range(RUNNING + waiting):
        scheduler.add(Request(index, prompts[index % 16], params))
    timed_step(scheduler)
    return scheduler


def timed_step(scheduler: Scheduler) -> float:
    start = time.perf_counter()
    scheduler.commit(scheduler.plan(0.0), [0] * RUNNING, 0.0)
    return 1000 * (time.perf_counter() - start)


def main() -> int:
    schedulers = [decoding_scheduler(waiting) for waiting in QUEUES]
    # Turn about, so that both see the same noise.
    steps = [[timed_step(scheduler) for scheduler in schedulers] for _ in range(STEPS)]
    medians = [statistics.median(times) for times in zip(*steps, strict=True)]
    findings = [
        Finding(f"median ms per step, {n:,} waiting", ms, most=2.5)
        for n, ms in zip(QUEUES, medians, strict=True)
    ]
    return report(
        [
            *findings,
            Finding("long queue over short, within 5% noise", medians[1] / medians[0], most=1.05),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
