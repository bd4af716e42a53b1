"""Prints how many distinct attention kernels 1,000 steps of a mixed workload compile for sm_90."""

import os
import random
from itertools import count

os.environ.pop("TRITON_INTERPRET", None)

import torch

from batchline import SamplingParams
from batchline.config import EngineConfig
from batchline.runtime.backends import triton_backend
from batchline.runtime.batch_builder import BatchBuilder
from batchline.runtime.kv_cache import LayerCache
from batchline.scheduling import Request, make_scheduler
from batchline_kernels.verification.offline import compiled_forms
from batchline_lab.simulation.executor import zero_tokens
from helpers.host_counter import Counts, MetaDevice

ARRIVALS_PER_STEP = [0] * 20 + [1, 1, 8]  # drawn from at random


def count_compilations(steps: int = 1000) -> int:
    config = EngineConfig(chunk_size=512, max_num_seqs=64)
    draw = random.Random(0)
    device = torch.device("meta")
    scheduler = make_scheduler(config, 8192, 8192)
    pool = torch.empty(8192, config.block_size, 8, 128, dtype=torch.bfloat16, device=device)
    backend = triton_backend(config, device, torch.bfloat16)
    attention = backend.attention(LayerCache(pool, pool), {})
    batches = BatchBuilder(config.block_size, device, backend.routing)
    ids = count()
    with MetaDevice(Counts()), compiled_forms("sm_90") as forms:
        for step in range(steps):
            arrivals = draw.choice(ARRIVALS_PER_STEP)
            if arrivals == 0 and not scheduler.has_work():
                arrivals = 1
            for _ in range(arrivals):
                prompt = [0] * int(2 ** draw.uniform(0, 12))
                params = SamplingParams(max_tokens=draw.randint(1, 100))
                scheduler.add(Request(next(ids), prompt, params))
            plan = scheduler.plan(step)
            batch = batches.build(plan.spans)
            q, k, v = pool.new_empty(len(batch.tokens), 48, 128).split([32, 8, 8], 1)
            attention(batch, q, k, v)
            scheduler.commit(plan, zero_tokens(plan), step)
    return len(forms)


if __name__ == "__main__":
    print(count_compilations())
