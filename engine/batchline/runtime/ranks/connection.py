"""One rank's link to the others, on torch.distributed.

Its process groups are its own, and not the default one, so a process can hold several engines.
"""

import os
import pickle
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from batchline.model.operations import Ranks
from batchline.runtime.graphs.runner import CudaCapture
from batchline.runtime.ranks import RankError, RankSetup

LOOPBACK = "127.0.0.1"
TO_CONNECT = timedelta(seconds=20)  # every rank has said that it is ready
TO_COMPUTE = timedelta(minutes=30)  # a rank may be compiling. One that dies is noticed at once
TO_LISTEN = timedelta(days=3650)  # an idle server sends nothing

Options = TypeVar("Options")


class Connection(Ranks):
    def __init__(self, store: dist.Store, rank: int, setup: RankSetup, on_gpu: bool) -> None:
        self.rank = rank
        self.count = setup.config.tensor_parallel
        self.capture = CudaCapture() if on_gpu else None  # for graphs that hold its collectives
        try:
            self._messages: Any = self._gloo(dist.PrefixStore("gloo", store), setup)
        except RuntimeError as error:
            raise RankError(f"rank {rank} could not connect to the others: {error}") from error
        self._tensors: Any = (
            self._nccl(dist.PrefixStore("nccl", store), setup) if on_gpu else self._messages
        )

    def all_reduce(self, partial: Tensor) -> Tensor:
        self._run(self._tensors.allreduce, [partial], _within(dist.AllreduceOptions, TO_COMPUTE))
        return partial

    def all_gather(self, columns: Tensor) -> Tensor:
        parts = [columns.new_empty(columns.shape) for _ in range(self.count)]
        options = _within(dist.distributed_c10d.AllgatherOptions, TO_COMPUTE)
        self._run(self._tensors.allgather, [parts], [columns.contiguous()], options)
        return torch.cat(parts, dim=1)

    def all_reduce_min(self, value: int) -> int:
        values = torch.tensor([value])
        options = _within(dist.AllreduceOptions, TO_LISTEN)  # another may still be downloading
        options.reduceOp = dist.ReduceOp.MIN  # type: ignore[assignment]
        self._run(self._messages.allreduce, [values], options)
        return int(values)

    def send(self, message: object) -> None:
        """Send a message from rank 0 to all the others."""
        content = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        self._broadcast(torch.tensor([len(content)]))
        self._broadcast(content)

    def receive(self) -> Any:
        length = self._broadcast(torch.tensor([0]))
        content = self._broadcast(torch.empty(int(length), dtype=torch.uint8))
        return pickle.loads(content.numpy().tobytes())

    def abort(self) -> None:
        """Stop NCCL's kernels, which would wait for a lost rank forever. Any thread may call this.

        gloo needs no abort, since it notices the loss itself.
        """
        if self.capture and self._tensors is not None:
            self.capture.close()  # NCCL's abort waits for the end of every graph that it is in
            self._tensors.abort()

    def close(self) -> None:
        self._messages = None  # first, so that the others learn of it: an abort may wait for theirs
        self.abort()
        self._tensors = None

    def _broadcast(self, tensor: Tensor) -> Tensor:
        options = _within(dist.BroadcastOptions, TO_LISTEN)
        options.rootRank = 0
        self._run(self._messages.broadcast, [tensor], options)
        return tensor

    def _run(self, collective: Any, *arguments: object) -> None:
        """Run a collective and wait for it. With NCCL the stream waits, and not the host."""
        try:
            collective(*arguments).wait()
        except RuntimeError as error:
            raise RankError(f"rank {self.rank} lost another rank: {error}") from error

    def _gloo(self, store: dist.Store, setup: RankSetup) -> dist.ProcessGroupGloo:
        if not setup.on_one_machine:
            return dist.ProcessGroupGloo(store, self.rank, self.count, TO_CONNECT)
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=LOOPBACK)]
        options._timeout = TO_CONNECT
        return dist.ProcessGroupGloo(store, self.rank, self.count, options)

    def _nccl(self, store: dist.Store, setup: RankSetup) -> Any:
        if setup.on_one_machine:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # NCCL takes this in no other way
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = TO_COMPUTE
        group = dist.ProcessGroupNCCL(store, self.rank, self.count, options)
        # It connects on first use, which must not be within a graph, and takes memory to do so.
        group.allreduce([torch.zeros(1, device="cuda")]).wait()  # type: ignore[attr-defined]
        return group


def _within(kind: type[Options], timeout: timedelta) -> Options:
    options = kind()
    options.timeout = timeout  # type: ignore[attr-defined]
    return options
