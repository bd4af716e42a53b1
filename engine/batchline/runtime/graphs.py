"""CUDA graphs for whole steps, attention included: one for each shape, over static buffers."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from batchline.model.ranks import Ranks
from batchline.runtime.batch import Batch
from batchline.runtime.graph_shapes import GraphShape, GraphShapes
from batchline.runtime.static_batch import StaticBatch

Forward = Callable[[], Tensor]
Capture = Callable[[Forward], Forward]


class Graphs:
    def __init__(
        self,
        *,
        forward: Callable[[Batch], Tensor],
        shapes: GraphShapes,
        static: StaticBatch,
        capture: Capture,
        ranks: Ranks,
    ) -> None:
        self.shapes = shapes
        self.enabled = True
        self._eager = forward
        self._static = static
        self._capture = capture
        self._ranks = ranks
        self._replays: dict[GraphShape, Forward] = {}

    def forward(self, batch: Batch) -> Tensor:
        """A batch that no graph fits runs eagerly."""
        shape = self.shapes.fit(batch) if self.enabled else None
        if shape is None:
            return self._eager(batch)
        self._static.load(batch, shape)
        if shape in self._replays:
            return self._replays[shape]()[: batch.sample_rows.shape[0]]
        return self._capture_and_compare(shape, batch)

    def _capture_and_compare(self, shape: GraphShape, batch: Batch) -> Tensor:
        replay = None
        failure = "on another rank"
        try:
            # A new view for each pass, so that what a step prepares is captured too.
            replay = self._capture(lambda: self._eager(self._static.view(shape)))
        except RuntimeError as error:
            failure = str(error)
        if not self._on_all_ranks(replay is not None) or replay is None:
            self._disable(f"capture failed: {failure}")
            return self._eager(batch)
        try:
            replayed = replay()[: batch.sample_rows.shape[0]].to(torch.float32, copy=True)
        except RuntimeError as error:
            self._disable(f"capture failed: {error}")
            return self._eager(batch)
        eager = self._eager(batch)  # last, so that the cache keeps eager's keys
        # The spare rows change the matmul and split shapes, so rounding differs a little.
        tolerance = 1e-3 if eager.dtype == torch.float32 else 0.1
        if self._on_all_ranks(bool((replayed - eager).norm() <= tolerance * eager.float().norm())):
            self._replays[shape] = replay
        else:
            self._disable(f"the first replay of {shape} differs from eager")
        return eager

    def _on_all_ranks(self, holds: bool) -> bool:
        """They must go the same way, since each pass waits for the others' sums."""
        return bool(self._ranks.least(int(holds)))

    def _disable(self, reason: str) -> None:
        warnings.warn(f"CUDA graphs are off, and steps run eagerly: {reason}", stacklevel=2)
        self.enabled = False
        self._replays.clear()
