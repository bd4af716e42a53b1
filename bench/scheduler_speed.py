"""Times planning and committing a step of 256 decodes, with a short queue and a very long one."""

import statistics
import sys
import time

from batchline import SamplingParams
from batchline.scheduling import Request, make_scheduler
from batchline.scheduling.config import SchedulerConfig
from batchline.scheduling.plan import SpanResult
from batchline.scheduling.scheduler import Scheduler
from harness.findings import Finding, report

RUNNING = 256
STEPS = 1000
SHORT_QUEUE = 1_000
LONG_QUEUE = 100_000
RESULTS = (SpanResult(tokens=(0,)),) * RUNNING


def decoding_scheduler(waiting: int) -> Scheduler:
    config = SchedulerConfig(chunk_size=None, max_num_seqs=RUNNING)
    scheduler = make_scheduler(config, num_blocks=100_000, max_model_len=8192)
    prompts = [[1] * (500 + extra) for extra in range(16)]
    params = SamplingParams(max_tokens=2 * STEPS)
    for index in range(RUNNING + waiting):
        scheduler.add(Request(index, prompts[index % 16], params))
    step_ms(scheduler)
    return scheduler


def step_ms(scheduler: Scheduler) -> float:
    start = time.perf_counter()
    scheduler.commit(scheduler.plan(now=0.0), RESULTS, now=0.0)
    return 1000 * (time.perf_counter() - start)


def main() -> int:
    schedulers = {waiting: decoding_scheduler(waiting) for waiting in (SHORT_QUEUE, LONG_QUEUE)}
    times: dict[int, list[float]] = {waiting: [] for waiting in schedulers}
    for _ in range(STEPS):  # turn about, so that both see the same noise
        for waiting, scheduler in schedulers.items():
            times[waiting].append(step_ms(scheduler))
    medians = {waiting: statistics.median(each) for waiting, each in times.items()}
    findings = [
        Finding(f"median ms per step, {waiting:,} waiting", ms, most=2.5)
        for waiting, ms in medians.items()
    ]
    ratio = medians[LONG_QUEUE] / medians[SHORT_QUEUE]
    return report([*findings, Finding("long queue over short, within 5% noise", ratio, most=1.05)])


if __name__ == "__main__":
    sys.exit(main())
