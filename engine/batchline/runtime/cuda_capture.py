"""Captures one executor's CUDA graphs, and destroys them when its communicator is to end."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch
from torch import Tensor

# A capture or a replay that takes longer is waiting for a lost rank, which only an abort ends.
MAX_CLOSE_WAIT_S = 5


class CudaCapture:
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
