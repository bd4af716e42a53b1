"""Tree masks, for a chunk of draft tokens that branches.

A chunk begins with its stem: the tokens that all later ones descend from. They are seen as cached
keys are, so only later keys need the masked loop, and a chain is all stem. Once a step,
`plan_trees_kernel` gives each later token its depth, and an interval [enter, leave) that holds the
`enter` of its descendants and of no other. Ancestry is then two comparisons. Its grid has a program
for each sequence, which takes those tokens one at a time, so a tree may have any size.

Keys lie in the cache in the chunk's order, but positions follow depth.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.gpu.attention.launch import as_indices

AT_ONCE = tl.constexpr(256)  # tokens
REFUSED = tl.constexpr(-1)  # in place of a stem, for a chunk with a parent that is not earlier


class Trees(NamedTuple):
    """The numbering of a call's trees. The entries of a stem's tokens are not written."""

    stems: Tensor  # (seqs,): their lengths
    depths: Tensor  # (tokens,)
    enters: Tensor  # (tokens,)
    leaves: Tensor  # (tokens,)


class TreeRows(NamedTuple):
    """Where a tile's rows are in their sequence's tree."""

    trees: Trees
    q_start: tl.tensor
    cached: tl.tensor  # keys before the chunk
    stem_end: tl.tensor  # the first key after the stem
    enter: tl.tensor  # [BLOCK_M]: -1 in the stem
    refused: tl.tensor  # the chunk has a parent that is not earlier


@triton.jit
def find_tree_rows(trees, tile, token, live, kv_len):
    """Return the `TreeRows` of a tile, and its rows' positions."""
    stem = tl.load(trees.stems + tile.seq)
    refused = stem == REFUSED
    stem = tl.where(refused, tile.q_len, stem)  # it has no numbers to read
    cached = kv_len - tile.q_len
    numbered = live & (token >= stem)  # [BLOCK_M]
    depth = tl.load(trees.depths + tile.q_start + token, mask=numbered, other=token)
    rows = TreeRows(
        trees=trees,
        q_start=tile.q_start,
        cached=cached,
        stem_end=cached + stem,
        enter=tl.load(trees.enters + tile.q_start + token, mask=numbered, other=-1),
        refused=refused,
    )
    return rows, cached + depth


@triton.jit
def tree_mask(rows, position, key, live, scoring):
    """Return the keys' positions [BLOCK_N], and which row sees which key [BLOCK_M, BLOCK_N]."""
    token = rows.q_start + (key - rows.cached)
    numbered = live & (key >= rows.stem_end)
    depth = tl.load(rows.trees.depths + token, mask=numbered, other=key - rows.cached)
    key_position = rows.cached + depth
    enter = tl.load(rows.trees.enters + token, mask=numbered, other=0)[None, :]
    leave = tl.load(rows.trees.leaves + token, mask=numbered, other=0)[None, :]
    is_ancestor = (enter <= rows.enter[:, None]) & (rows.enter[:, None] < leave)
    is_earlier = key[None, :] < tl.minimum(position + 1, rows.stem_end)[:, None]
    seen = live[None, :] & (is_ancestor | is_earlier)
    if scoring.window is not None:
        seen &= key_position[None, :] > (position - scoring.window)[:, None]
    return key_position, seen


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
        _number(trees.depths + q_start, enters, leaves, parents, stem, q_len)


@triton.jit
def _find_stem(parents, q_len):
    """Return the length of the stem, which ends at the earliest token that a branch leaves."""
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
    """Store each token's subtree size, and its offset from its parent."""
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
def _number(depths, enters, leaves, parents, stem, q_len):
    """Turn offsets into `enters` and sizes into `leaves`, in place."""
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
    with torch.cuda.device_of(parents):
        plan_trees_kernel[(seqs,)](
            trees, as_indices(parents), cu_seqlens_q, num_warps=1, enable_fp_fusion=True
        )
    return trees
