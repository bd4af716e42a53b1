"""Counts how evenly the Hopper kernel's programs load an H100's SMs. It is not a timing.

Gluon cannot be interpreted, and emulating a long prompt would take hours. So this runs the real
planner, and the functions with which each program finds its keys, in the interpreter.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl

from batchline_kernels.gpu.attention.launch import Launch, find_prefill_tile, live_rows
from batchline_kernels.gpu.attention.online_softmax import tile_keys
from batchline_kernels.gpu.attention.split_kv import (
    count_key_tiles,
    find_split,
    plan_splits,
    split_keys,
)
from batchline_kernels.options import HOPPER_PREFILL, Features
from batchline_kernels.verification.tracer import Trace, TracedLaunch, Work, balance

BLOCK_SIZE = 16


@triton.jit
def count_steps(steps, kv_lens, cu_seqlens_q, num_seqs, num_tiles, scoring, plan, S: tl.constexpr):
    """Store the steps that each KV split's programs take through their ring."""
    split = find_split(tl.program_id(0), plan)
    tile = find_prefill_tile(split.tile, num_tiles, cu_seqlens_q, num_seqs, S)
    if (split.split_idx < split.num_splits) & (live_rows(tile, S) > 0):
        start, end = tile_keys(tile, tl.load(kv_lens + tile.seq), scoring, S)
        start, end = split_keys(start, end, split, plan, S)
        tl.store(steps + tl.program_id(0), count_key_tiles(start, end, S) + 1)


def steps_of_programs(
    kv_lens: Sequence[int], q_lens: Sequence[int], heads: int = 32, kv_heads: int = 8
) -> list[int]:
    """Return the steps of each program of a causal, paged call, in launch order."""
    q = torch.empty(sum(q_lens), heads, 128, dtype=torch.bfloat16)
    cache = q.new_empty(1, BLOCK_SIZE, kv_heads, 128)
    launch = Launch(HOPPER_PREFILL, q, cache, cache, Features(scale=1.0, lookahead=0))
    lengths = torch.tensor(kv_lens, dtype=torch.int32)
    offsets = torch.tensor(list(accumulate(q_lens, initial=0)), dtype=torch.int32)
    grid = plan_splits(launch, lengths, offsets, table_width=-(-max(kv_lens) // BLOCK_SIZE))
    steps = torch.zeros(grid.programs // kv_heads, dtype=torch.int32)
    count_steps[(len(steps),)](
        steps,
        kv_lens=lengths,
        cu_seqlens_q=offsets,
        num_seqs=len(kv_lens),
        num_tiles=grid.num_tiles,
        scoring=launch.operands.scoring,
        plan=grid.plan,
        S=launch.shape,
    )
    return steps.repeat_interleave(kv_heads).tolist()


def hopper_balance(prompts: Sequence[int]) -> float:
    """Return the mean steps of an SM over the busiest one's. One program fits an SM at a time."""
    launch = TracedLaunch(HOPPER_PREFILL)
    for program, steps in enumerate(steps_of_programs(prompts, prompts)):
        launch.programs[program, 0, 0] = Work(loaded=steps)
    return balance(Trace(checks=False, launches=[launch]))
