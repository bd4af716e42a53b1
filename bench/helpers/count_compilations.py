"""Prints how many distinct kernels 1,000 steps of a mixed workload compile for sm_90."""

import os
import random
from itertools import count

os.environ.pop("TRITON_INTERPRET", None)

import torch

import batchline_kernels
from batchline import SamplingParams
from batchline.runtime.attention import PagedAttention
from batchline.runtime.batch import build_batch
from batchline.runtime.kv_cache import LayerCache
from batchline.scheduling import Request, make_scheduler
from batchline.scheduling.config import SchedulerConfig
from batchline.simulation.executor import zero_tokens
from batchline_kernels.verification.offline import compiling_for

ARRIVALS_PER_STEP = [0] * 20 + [1, 1, 8]  # drawn from at random


def count_compilations(steps: int = 1000) -> int:
    config = SchedulerConfig(chunk_size=512, max_num_seqs=64)
    draw = random.Random(0)
    device = torch.device("meta")
    scheduler = make_scheduler(config, 8192, 8192)
    pool = torch.empty(8192, config.block_size, 8, 128, dtype=torch.bfloat16, device=device)
    attention = PagedAttention(batchline_kernels, LayerCache(pool, pool), options={})
    ids = count()
    with compiling_for("sm_90") as compiled:
        for step in range(steps):
            arrivals = draw.choice(ARRIVALS_PER_STEP)
            if arrivals == 0 and not scheduler.has_work():
                arrivals = 1
            for _ in range(arrivals):
                prompt = [0] * int(2 ** draw.uniform(0, 12))
                params = SamplingParams(max_tokens=draw.randint(1, 100))
                scheduler.add(Request(next(ids), prompt, params))
            plan = scheduler.plan(step)
            batch = build_batch(plan.spans, config.block_size, device)
            q, k, v = pool.new_empty(len(batch.tokens), 48, 128).split([32, 8, 8], 1)
            attention(batch, q, k, v)
            scheduler.commit(plan, zero_tokens(plan), step)
    return len({kernel.hash for kernel in compiled})


if __name__ == "__main__":
    print(count_compilations())
