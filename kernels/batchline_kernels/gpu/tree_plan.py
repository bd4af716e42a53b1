"""Numbers each chunk's tree, so that two comparisons tell whether a token sees another.

Grid: one program for each sequence, launched once for any number of layers.

A chunk begins with its stem: the tokens that all later ones descend from. They need no numbers,
since they are seen as cached keys are, and a chain is all stem. Each token after the stem gets its
depth and an interval [enter, leave) that holds the `enter` of its descendants and of no other.
Those tokens are taken one at a time, so a tree may have any size.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.gpu.launch import as_indices
from batchline_kernels.gpu.records import Trees

AT_ONCE = tl.constexpr(256)  # tokens
REFUSED = tl.constexpr(-1)  # in place of a stem, for a chunk with a parent that is not earlier


@triton.jit(do_not_specialize=["parents", "cu_seqlens_q"])
def plan_trees_kernel(
    trees,  # the result
    parents,  # (tokens,)
    cu_seqlens_q,  # (num_seqs + 1,)
):
    seq = tl.program_id(0)
    q_start = tl.load(cu_seqlens_q + seq)
    q_len = tl.load(cu_seqlens_q + seq + 1) - q_start
    parents += q_start
    stem = _find_stem(parents, q_len)
    tl.store(trees.stems + seq, stem)
    if (stem != REFUSED) & (stem < q_len):
        enters = trees.enters + q_start
        leaves = trees.leaves + q_start
        _measure(enters, leaves, parents, stem, q_len)
        _place(trees.depths + q_start, enters, leaves, parents, stem, q_len)


@triton.jit
def _find_stem(parents, q_len):
    """It ends with the earliest token that a branch leaves from."""
    stem = q_len
    for first in range(0, q_len, AT_ONCE):
        token = first + tl.arange(0, AT_ONCE)
        parent = tl.load(parents + token, mask=token < q_len, other=token - 1)
        ends = tl.where(parent == token - 1, q_len, parent + 1)
        ends = tl.where((parent < -1) | (parent >= token), REFUSED, ends)
        stem = tl.minimum(stem, tl.min(ends, 0))
    return stem


@triton.jit
def _measure(offsets, sizes, parents, stem, q_len):
    """Each token's size, which counts it and its descendants, and its offset from its parent."""
    for first in range(stem, q_len, AT_ONCE):
        some = first + tl.arange(0, AT_ONCE)
        tl.store(sizes + some, 1, mask=some < q_len)
    below_stem = 0
    for done in range(0, q_len - stem):  # children come before their parents
        tl.debug_barrier()  # one thread stored what all of them now load
        token = q_len - 1 - done
        parent = tl.load(parents + token)
        size = tl.load(sizes + token)
        taken = tl.load(sizes + parent, mask=parent >= stem, other=below_stem)
        tl.debug_barrier()
        tl.store(offsets + token, taken)
        tl.store(sizes + parent, taken + size, mask=parent >= stem)
        below_stem += tl.where(parent >= stem, 0, size)


@triton.jit
def _place(depths, enters, leaves, parents, stem, q_len):
    """Turns offsets into `enters` and sizes into `leaves`, in place."""
    for token in range(stem, q_len):
        tl.debug_barrier()
        parent = tl.load(parents + token)
        depth = tl.load(depths + parent, mask=parent >= stem, other=stem - 1) + 1
        enter = tl.load(enters + parent, mask=parent >= stem, other=0) + tl.load(enters + token)
        size = tl.load(leaves + token)
        tl.debug_barrier()
        tl.store(depths + token, depth)
        tl.store(enters + token, enter)
        tl.store(leaves + token, enter + size)


def plan_trees(parents: Tensor, cu_seqlens_q: Tensor) -> Trees:
    seqs = len(cu_seqlens_q) - 1
    trees = Trees(
        stems=parents.new_empty(seqs, dtype=torch.int32),
        depths=parents.new_empty(parents.shape, dtype=torch.int32),
        enters=parents.new_empty(parents.shape, dtype=torch.int32),
        leaves=parents.new_empty(parents.shape, dtype=torch.int32),
    )
    plan_trees_kernel[(seqs,)](
        trees, as_indices(parents), cu_seqlens_q, num_warps=1, enable_fp_fusion=True
    )
    return trees
