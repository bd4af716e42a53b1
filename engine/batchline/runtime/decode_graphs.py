"""CUDA graphs for steps that only decode: one graph per batch-size bucket, over static buffers.

`capture` is the only part that needs a GPU, so the padded path is tested on a CPU with a stand-in.
"""

import warnings
from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from batchline.model.decoder import Decoder
from batchline.runtime.batch import Batch, Group

Forward = Callable[[], Tensor]
LARGEST_BUCKET = 512


class CudaCapture:
    def __init__(self) -> None:
        self._pool = (
            torch.cuda.graph_pool_handle()
        )  # one graph runs at a time, so they share their memory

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
        decoder: Decoder,
        max_batch: int,
        table_width: int,
        capture: Callable[[Forward], Forward],
    ) -> None:
        self._decoder, self._capture = decoder, capture
        most = min(max_batch, LARGEST_BUCKET)
        self.buckets = [size for size in (1, 2, 4, 8, *range(16, most, 16)) if size < most] + [most]
        self._replays: dict[int, Forward] = {}
        self.enabled = True

        def buffer(*size: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(size, dtype=dtype, device=decoder.backend.device)

        self._tokens, self._positions, self._slots = buffer(most), buffer(most), buffer(most)
        self._table, self._kv_lens = (
            buffer(most, table_width, dtype=torch.int32),
            buffer(most, dtype=torch.int32),
        )
        self._rows = torch.arange(most + 1, dtype=torch.int32, device=decoder.backend.device)

    def forward(self, batch: Batch) -> Tensor:
        """As `Decoder.forward`, which also runs the batches that no graph fits."""
        group, rows = batch.decodes, len(batch.tokens)
        if not self.enabled or group is None or batch.prompts or batch.chunks:
            return self._decoder.forward(batch)
        if rows > self.buckets[-1] or group.block_table.shape[1] > self._table.shape[1]:
            return self._decoder.forward(batch)

        size = self.buckets[bisect_left(self.buckets, rows)]
        self._tokens[:rows], self._positions[:rows] = batch.tokens, batch.positions
        self._slots[:rows], self._kv_lens[:rows] = batch.slots, group.kv_lens
        self._table[:rows, : group.block_table.shape[1]] = group.block_table
        self._slots[rows:size].fill_(-1)  # padding rows write no key and read none
        self._kv_lens[rows:size].zero_()
        if size in self._replays:
            return self._replays[size]()[batch.sample_rows]
        return self._capture_and_compare(size, batch)

    def _capture_and_compare(self, size: int, batch: Batch) -> Tensor:
        group = Group(
            slice(0, size), self._table[:size], self._kv_lens[:size], self._rows[: size + 1]
        )
        padded = Batch(
            self._tokens[:size],
            self._positions[:size],
            self._slots[:size],
            self._rows[:size],
            group,
        )
        try:
            replay = self._capture(lambda: self._decoder.forward(padded))
            replayed = replay()[batch.sample_rows].float()
        except RuntimeError as error:
            self._disable(f"capture failed: {error}")
            return self._decoder.forward(batch)
        eager = self._decoder.forward(batch)  # last, so that the cache keeps eager's keys
        # Padding changes the matmul and split shapes, so rounding differs a little.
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
