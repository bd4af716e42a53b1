"""CUDA graphs for steps that only decode: one graph per batch-size bucket, over static buffers.

flash-attn deals out the block table's width among its splits, whatever the true lengths, so a table
as wide as the model's context leaves every key to the first few. The batch sizes that it splits
therefore get a graph for each power of two of that width.

`capture` is the only part that needs a GPU, so the padded path is tested on a CPU with a stand-in.
"""

import warnings
from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from batchline.runtime.batch import Batch, Group

Forward = Callable[[], Tensor]
LARGEST_BUCKET = 512


class GraphShape(NamedTuple):
    rows: int
    table_width: int


class CudaCapture:
    def __init__(self) -> None:
        # One graph runs at a time, so they share their memory.
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, forward: Forward) -> Forward:
        forward()  # compiles the kernels, which cannot happen during capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool):
            hidden = forward()

        def replay() -> Tensor:
            graph.replay()
            return hidden

        return replay


class DecodeGraphs:
    def __init__(
        self,
        *,
        forward: Callable[[Batch], Tensor],
        device: torch.device,
        max_batch: int,
        table_width: int,
        capture: Callable[[Forward], Forward],
        narrow_up_to: int = 0,
    ) -> None:
        """Buckets of at most `narrow_up_to` rows also get graphs with narrower tables."""
        self._eager = forward
        self._capture = capture
        self._replays: dict[GraphShape, Forward] = {}
        self.enabled = True
        most = min(max_batch, LARGEST_BUCKET)
        self.buckets = [size for size in (1, 2, 4, 8, *range(16, most, 16)) if size < most] + [most]
        narrower = [2**power for power in range((table_width - 1).bit_length())]
        self._widths = {
            size: [*narrower, table_width] if size <= narrow_up_to else [table_width]
            for size in self.buckets
        }

        self._tokens = torch.zeros(most, dtype=torch.int64, device=device)
        self._positions = torch.zeros_like(self._tokens)
        self._slots = torch.zeros_like(self._tokens)
        self._table = torch.zeros(most, table_width, dtype=torch.int32, device=device)
        self._kv_lens = torch.zeros(most, dtype=torch.int32, device=device)
        self._rows = torch.arange(most + 1, dtype=torch.int32, device=device)

    def warm_up_shapes(self) -> list[GraphShape]:
        """For each graph, a batch that uses it, with the narrowest table that does."""
        shapes = []
        for size, widths in self._widths.items():
            for previous in (0, *widths[:-1]):
                shapes.append(GraphShape(size, table_width=previous + 1))
        return shapes

    def forward(self, batch: Batch) -> Tensor:
        """A batch that no graph fits runs eagerly."""
        group = batch.decodes
        rows = len(batch.tokens)
        if not self.enabled or group is None or batch.prompts or batch.chunks:
            return self._eager(batch)
        width = group.block_table.shape[1]
        if rows > self.buckets[-1] or width > self._table.shape[1]:
            return self._eager(batch)

        size = self.buckets[bisect_left(self.buckets, rows)]
        widths = self._widths[size]
        shape = GraphShape(size, table_width=widths[bisect_left(widths, width)])
        self._tokens[:rows] = batch.tokens
        self._positions[:rows] = batch.positions
        self._slots[:rows] = batch.slots
        self._kv_lens[:rows] = group.kv_lens
        self._table[:rows, :width] = group.block_table
        self._slots[rows:size].fill_(-1)  # the spare rows write no key and read none
        self._kv_lens[rows:size].zero_()
        if shape in self._replays:
            return self._replays[shape]()[batch.sample_rows]
        return self._capture_and_compare(shape, batch)

    def _static_batch(self, shape: GraphShape) -> Batch:
        size = shape.rows
        return Batch(
            tokens=self._tokens[:size],
            positions=self._positions[:size],
            slots=self._slots[:size],
            sample_rows=self._rows[:size],
            decodes=Group(
                rows=slice(0, size),
                block_table=self._table[:size, : shape.table_width],
                kv_lens=self._kv_lens[:size],
                cu_seqlens_q=self._rows[: size + 1],
            ),
        )

    def _capture_and_compare(self, shape: GraphShape, batch: Batch) -> Tensor:
        static = self._static_batch(shape)
        try:
            replay = self._capture(lambda: self._eager(static))
            replayed = replay()[batch.sample_rows].float()
        except RuntimeError as error:
            self._disable(f"capture failed: {error}")
            return self._eager(batch)
        eager = self._eager(batch)  # last, so that the cache keeps eager's keys
        # The spare rows change the matmul and split shapes, so rounding differs a little.
        tolerance = 1e-3 if eager.dtype == torch.float32 else 0.1
        if (replayed - eager).norm() <= tolerance * eager.float().norm():
            self._replays[shape] = replay
        else:
            self._disable(f"the first replay at batch size {shape.rows} differs from eager")
        return eager

    def _disable(self, reason: str) -> None:
        warnings.warn(f"CUDA graphs are off, and decode runs eagerly: {reason}", stacklevel=2)
        self.enabled = False
        self._replays.clear()
