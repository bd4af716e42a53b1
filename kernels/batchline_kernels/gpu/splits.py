"""The host's half of split-KV: room for the pieces, and the launches before and after attention.

The host knows upper bounds alone. It sizes the grid from them, and surplus programs exit at once.
"""

from math import ceil
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from batchline_kernels.gpu.launch import Launch, Operands, as_indices
from batchline_kernels.gpu.merge import merge_splits_kernel
from batchline_kernels.gpu.records import Splits
from batchline_kernels.gpu.split_plan import LEAST_KEYS_PER_ROW, plan_splits_kernel
from batchline_kernels.gpu.tree_plan import plan_trees
from batchline_kernels.options import Features

MAX_SPLITS = 64  # of `num_splits` and `batch_invariant`
INVARIANT_PIECE_KEYS = 512
LEAST_PIECE_KEYS = 256  # the planner asks for more where tiles have many rows


class SplitKind(NamedTuple):
    pieces_per_sm: int  # the most that splitting may add
    partial_dtype: torch.dtype | None  # None for the queries'
    merge_splits: int
    merge_rows: int
    merge_warps: int


# A decode's partial results are few. A prefill's are a whole tile each, and in float32 they alone
# would be an eighth of the traffic.
PREFILL = SplitKind(
    pieces_per_sm=4, partial_dtype=None, merge_splits=4, merge_rows=16, merge_warps=4
)
# Several warps would share out one row's pieces, and sum them through shared memory, with bank
# conflicts. One warp sums them in its registers.
DECODE = SplitKind(
    pieces_per_sm=8, partial_dtype=torch.float32, merge_splits=16, merge_rows=1, merge_warps=1
)


class SplitRule(NamedTuple):
    least_keys: int  # of a piece
    most_splits: int  # of a tile
    most_pieces: int
    by_work: bool  # otherwise each tile is cut by its own length alone


class PagedWork:
    """A paged call's tiles, and their pieces. `cu_seqlens_q` is None for decode.

    Making one launches the planners. The plans and the scratch serve any number of layers in turn.
    """

    def __init__(
        self,
        launch: Launch,
        block_table: Tensor,
        kv_lens: Tensor,
        cu_seqlens_q: Tensor | None,
    ) -> None:
        self.launch = launch
        self.block_table = as_indices(block_table)
        self.kv_lens = as_indices(kv_lens)
        self.num_seqs, self.table_width = block_table.shape
        shape = launch.shape
        if cu_seqlens_q is None:
            self._kind = DECODE
            self._rows = min(shape.ROWS, shape.GROUP)
            self.cu_seqlens_q = None
            self.num_tiles = self.num_seqs * ceil(shape.GROUP / shape.ROWS)
        else:
            self._kind = PREFILL
            self._rows = shape.ROWS
            self.cu_seqlens_q = as_indices(cu_seqlens_q)
            self.num_tiles = launch.prefill_tiles(self.num_seqs)
        self.trees = None
        if launch.features.parents is not None and self.cu_seqlens_q is not None:
            self.trees = plan_trees(launch.features.parents, self.cu_seqlens_q)
        self._rule = self._choose_rule(launch.features)
        self.grid = (self._rule.most_pieces * shape.KV_HEADS,)
        self.splits = self._plan()

    def merge(self, operands: Operands) -> None:
        if self.splits is None:
            return
        merge_splits_kernel[self.grid](
            out=operands.out,
            lse=operands.lse,
            cu_seqlens_q=self.cu_seqlens_q,
            num_seqs=self.num_seqs,
            num_tiles=self.num_tiles,
            splits=self.splits,
            MERGE_SPLITS=self._kind.merge_splits,
            MERGE_ROWS=self._kind.merge_rows,
            S=self.launch.shape,
            num_warps=self._kind.merge_warps,
            enable_fp_fusion=True,
        )

    def _plan(self) -> Splits | None:
        """None, and no launch, if no tile can be split."""
        launch = self.launch
        rule = self._rule
        if rule.most_splits == 1 and not launch.features.batch_invariant:
            return None
        out = launch.operands.out
        rows = (rule.most_pieces, launch.shape.KV_HEADS, self._rows)
        splits = Splits(
            first_pieces=out.new_empty(self.num_tiles + 1, dtype=torch.int32),
            owners=out.new_empty(rule.most_pieces, dtype=torch.int32),
            partials=out.new_empty((*rows, launch.shape.DIM), dtype=self._kind.partial_dtype),
            log_sums=out.new_empty(rows, dtype=torch.float32),
            ROWS=tl.constexpr(self._rows),
        )
        plan_splits_kernel[(1,)](
            first_pieces=splits.first_pieces,
            owners=splits.owners,
            kv_lens=self.kv_lens,
            cu_seqlens_q=self.cu_seqlens_q,
            num_seqs=self.num_seqs,
            num_tiles=self.num_tiles,
            least_size=ceil(rule.least_keys / launch.shape.KEYS),
            most_splits=rule.most_splits,
            most_pieces=rule.most_pieces,
            scoring=launch.operands.scoring,
            SMS=launch.target.sms if rule.by_work else None,
            S=launch.shape,
            num_warps=8,
            enable_fp_fusion=True,
        )
        return splits

    def _choose_rule(self, features: Features) -> SplitRule:
        if features.num_splits is not None:
            return self._fixed_rule(least_keys=1, most_splits=features.num_splits)

        shape = self.launch.shape
        longest = self.table_width * self.launch.block_size
        if features.window is not None:  # it may begin inside a tile of keys
            longest = min(longest, features.window + shape.KEYS)
        if features.batch_invariant:
            # The most binds only at MAX_SPLITS, so the cuts follow the sequence's length alone.
            needed = ceil(longest / INVARIANT_PIECE_KEYS)
            return self._fixed_rule(least_keys=INVARIANT_PIECE_KEYS, most_splits=max(1, needed))

        if features.host_kv_lens is not None:
            longest = min(longest, max(features.host_kv_lens, default=0))
        mean_rows = min(self._rows, ceil(self.launch.tokens / self.num_seqs) * shape.GROUP)
        most_splits = 1
        if longest > LEAST_KEYS_PER_ROW.value * mean_rows:  # the fullest tile has no fewer
            most_splits = ceil(longest / LEAST_PIECE_KEYS)
        added = ceil(self._kind.pieces_per_sm * self.launch.target.sms / shape.KV_HEADS)
        return SplitRule(
            least_keys=LEAST_PIECE_KEYS,
            most_splits=most_splits,
            most_pieces=min(self.num_tiles + added, self.num_tiles * most_splits),
            by_work=True,
        )

    def _fixed_rule(self, least_keys: int, most_splits: int) -> SplitRule:
        most_splits = min(most_splits, MAX_SPLITS)
        return SplitRule(least_keys, most_splits, self.num_tiles * most_splits, by_work=False)
