"""A rank other than 0: it loads its shard, and then does what rank 0's executor does."""

import time

import torch
import torch.distributed as dist

from batchline.runtime.backends import choose_backend
from batchline.runtime.executor import ModelExecutor
from batchline.runtime.ranks.connection import Connection
from batchline.runtime.ranks.job import POLL_S, Job, RankError


def follow(store: dist.Store, rank: int, device_index: int, job: Job) -> None:
    """Returns when rank 0 closes. If it fails, it first leaves the cause in the store."""
    connection = None
    try:
        backend = choose_backend(job.config)
        if backend.on_gpu:
            torch.cuda.set_device(device_index)
        store.set(f"ready/{rank}", "")
        while not store.check(["connect"]):
            if store.check(["called off"]):
                return
            time.sleep(POLL_S)
        connection = Connection(store, rank, job, backend.on_gpu)
        executor = ModelExecutor(
            model=job.model,
            config=job.config,
            backend=backend,
            ranks=connection,
            spec=job.spec,
            capture=connection.capture,
        )
        while (call := connection.receive()) is not None:
            method, arguments = call
            getattr(executor, method)(*arguments)
    except RankError:
        raise
    except Exception as error:
        store.set(f"failure/{rank}", f"{type(error).__name__}: {error}")
        raise
    finally:  # a group that is only dropped aborts itself, whether or not its graphs are gone
        if connection is not None:
            connection.close()
