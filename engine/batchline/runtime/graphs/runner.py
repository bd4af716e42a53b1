"""CUDA graphs for whole steps, attention included: one for each shape, over static buffers."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch
from torch import Tensor

from batchline.model.operations import Ranks
from batchline.runtime.batch import Batch
from batchline.runtime.graphs.shapes import GraphShape, GraphShapes
from batchline.runtime.graphs.static_batch import StaticBatch

Forward = Callable[[], Tensor]
Capture = Callable[[Forward], Forward]
# A capture or a replay that takes longer is waiting for a lost rank, which only an abort ends.
MAX_CLOSE_WAIT_S = 5


class GraphRunner:
    def __init__(
        self,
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
        """Run the batch through the graph that fits it, or eagerly if none does."""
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
        """Return whether it holds on every rank. They must agree, as each waits for the others."""
        return bool(self._ranks.all_reduce_min(int(holds)))

    def _disable(self, reason: str) -> None:
        warnings.warn(f"CUDA graphs are off, and steps run eagerly: {reason}", stacklevel=2)
        self.enabled = False
        self._replays.clear()


class CudaCapture:
    """Captures one executor's CUDA graphs, and destroys them when its communicator is to end."""

    def __init__(self) -> None:
        # One graph runs at a time, so they share their memory, and for that their stream.
        self._pool = torch.cuda.graph_pool_handle()
        # PyTorch's own capture stream serves every engine in the process, and destroying a graph
        # frees the cuBLAS workspace of the stream that it was captured on.
        self._stream = torch.cuda.Stream()
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self._in_use = threading.Lock()
        self._closed = False

    def __call__(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        self._stream.wait_stream(torch.cuda.current_stream())
        # This block also restores the stream, which `torch.cuda.graph` does not if a capture fails.
        with torch.cuda.stream(self._stream):
            try:
                forward()  # compiles the kernels first, and allocates this stream's workspace
            finally:
                torch.cuda.synchronize()
            with self._using_graphs():
                graph = torch.cuda.CUDAGraph()
                self._graphs.add(graph)
                # NCCL's watchdog makes CUDA calls on a thread of its own.
                with torch.cuda.graph(
                    graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
                ):
                    hidden = forward()

        def replay() -> Tensor:
            with self._using_graphs():
                graph.replay()
            return hidden

        return replay

    def close(self) -> None:
        """Destroy every graph, whoever still refers to it. Any thread may call this.

        If another thread is stuck in a capture or a replay, that thread does it when it comes out.
        """
        self._closed = True
        if not self._in_use.acquire(timeout=MAX_CLOSE_WAIT_S):
            return
        try:
            for graph in self._graphs:
                graph.reset()
        finally:
            self._in_use.release()

    @contextmanager
    def _using_graphs(self) -> Iterator[None]:
        try:
            with self._in_use:
                if self._closed:
                    raise RuntimeError("the CUDA graphs have been destroyed")
                yield
        finally:
            if self._closed:
                self.close()
