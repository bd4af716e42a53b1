"""CUDA graphs for steps that only decode: one graph per batch-size bucket, over static buffers.

`capture` is the only part that needs a GPU, so the padded path is tested on a CPU with a stand-in.
"""

import warnings
from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from batchline.runtime.batch import Batch, Group

Forward = Callable[[], Tensor]
LARGEST_BUCKET = 512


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
    ) -> None:
        self._eager = forward
        self._capture = capture
        self._replays: dict[int, Forward] = {}
        self.enabled = True
        most = min(max_batch, LARGEST_BUCKET)
        self.buckets = [size for size in (1, 2, 4, 8, *range(16, most, 16)) if size < most] + [most]

        self._tokens = torch.zeros(most, dtype=torch.int64, device=device)
        self._positions = torch.zeros_like(self._tokens)
        self._slots = torch.zeros_like(self._tokens)
        self._table = torch.zeros(most, table_width, dtype=torch.int32, device=device)
        self._kv_lens = torch.zeros(most, dtype=torch.int32, device=device)
        self._rows = torch.arange(most + 1, dtype=torch.int32, device=device)

    def forward(self, batch: Batch) -> Tensor:
        """A batch that no graph fits runs eagerly."""
        group = batch.decodes
        rows = len(batch.tokens)
        if not self.enabled or group is None or batch.prompts or batch.chunks:
            return self._eager(batch)
        if rows > self.buckets[-1] or group.block_table.shape[1] > self._table.shape[1]:
            return self._eager(batch)

        size = self.buckets[bisect_left(self.buckets, rows)]
        self._tokens[:rows] = batch.tokens
        self._positions[:rows] = batch.positions
        self._slots[:rows] = batch.slots
        self._kv_lens[:rows] = group.kv_lens
        self._table[:rows, : group.block_table.shape[1]] = group.block_table
        self._slots[rows:size].fill_(-1)  # the spare rows write no key and read none
        self._kv_lens[rows:size].zero_()
        if size in self._replays:
            return self._replays[size]()[batch.sample_rows]
        return self._capture_and_compare(size, batch)

    def _static_batch(self, size: int) -> Batch:
        return Batch(
            tokens=self._tokens[:size],
            positions=self._positions[:size],
            slots=self._slots[:size],
            sample_rows=self._rows[:size],
            decodes=Group(
                rows=slice(0, size),
                block_table=self._table[:size],
                kv_lens=self._kv_lens[:size],
                cu_seqlens_q=self._rows[: size + 1],
            ),
        )

    def _capture_and_compare(self, size: int, batch: Batch) -> Tensor:
        static = self._static_batch(size)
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
            self._replays[size] = replay
        else:
            self._disable(f"the first replay at batch size {size} differs from eager")
        return eager

    def _disable(self, reason: str) -> None:
        warnings.warn(f"CUDA graphs are off, and decode runs eagerly: {reason}", stacklevel=2)
        self.enabled = False
        self._replays.clear()
