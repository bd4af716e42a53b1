"""The arguments of the attention kernels, and the calls that carry a plan out."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from batchline_kernels.cpu import decode, prefill
from batchline_kernels.cpu.attention_plan import Heads, Mask, Plan
from batchline_kernels.cpu.kernel import UNLIMITED, Call, Operand, Variable
from batchline_kernels.cpu.merge import merge_splits


class Attention(NamedTuple):
    """One layer's tensors. All are contiguous, except for `q_stride` and a latent cache's `v`."""

    out: Operand  # float32, (tokens, heads, value_dim)
    q: Operand  # float32
    q_stride: int
    k: Tensor  # (blocks, block size, KV heads, dim)
    v: Tensor  # contiguous, or a view of the start of each key
    table: Operand  # int32 block ids
    parents: Operand  # int32, (tokens,). Read only for a chunk that is a tree
    scale: float
    k_scale: Tensor | None = None  # (blocks, block size, KV heads)
    v_scale: Tensor | None = None
    sinks: Tensor | None = None  # float32, (heads,)
    lse: Operand | None = None  # float32, (heads, tokens)
    lse_stride: int | Variable = 0


def attention_calls(attention: Attention, plan: Plan, heads: Heads, mask: Mask) -> list[Call]:
    """Return the calls that carry a plan out. A kernel with no work is not even compiled."""
    # The merge is given no cache, so that one build of it serves every type of cache.
    for_merge: dict[str, Any] = {
        "out": attention.out,
        "lse": attention.lse,
        "lse_stride": attention.lse_stride,
        "sinks": attention.sinks,
        "kv_heads": heads.kv,
        "group": heads.queries // heads.kv,
        "value_dim": heads.value_dim,
        "scale": attention.scale,
        "scale_log2": attention.scale / math.log(2),  # from a dot product to a score in log2 units
        **plan._asdict(),
    }
    arguments = for_merge | attention._asdict() | mask._asdict()
    arguments["block_size"] = attention.k.shape[1]
    arguments["dim"] = heads.dim
    arguments["v_stride"] = heads.value_dim if attention.v.is_contiguous() else heads.dim
    calls = []
    if plan.prefill_tasks:
        attend_tiles = prefill.attend_tile(
            max_tasks=plan.prefill_tasks,
            tasks_per_thread=UNLIMITED,
            scratch_floats=prefill.scratch_floats(heads),
            **arguments,
        )
        calls.append(attend_tiles)
    if plan.decode_tile_count:
        attend_splits = decode.attend_splits(
            max_tasks=plan.split_count, scratch_floats=decode.scratch_floats(heads), **arguments
        )
        calls += [attend_splits, merge_splits(max_tasks=plan.decode_tile_count, **for_merge)]
    return calls
