"""The other ranks as torchrun started them. It runs one command in every process.

Rank 0 runs that command. The others stop where it would first build an engine, follow each engine
that rank 0 builds, and exit when it does. Nothing here loads torch outside torchrun.
"""

import atexit
import os
import pickle
import time
from contextlib import suppress
from itertools import count
from typing import TYPE_CHECKING

from batchline.checks import SettingError
from batchline.runtime.ranks.job import POLL_S, Job, RankError

if TYPE_CHECKING:
    from torch.distributed import Store


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


def follow_unless_first() -> None:
    """Returns on rank 0, and outside torchrun. Any other rank ends in SystemExit."""
    if not is_under_torchrun():
        return
    store = _shared_store()
    rank = int(os.environ["RANK"])
    if rank == 0:
        atexit.register(store.set, "ended", "")
        return
    from batchline.runtime.ranks.follower import follow

    for number in count(1):
        own_store = _store_of_job(store, number)
        while not own_store.check(["job"]):
            if store.check(["ended"]):
                raise SystemExit(0)
            time.sleep(POLL_S)
        job: Job = pickle.loads(own_store.get("job"))
        if rank < job.config.tensor_parallel:
            # One engine's failure is reported by rank 0, and a sweep then goes on to the next.
            with suppress(RankError, SettingError):
                follow(own_store, rank, int(os.environ["LOCAL_RANK"]), job)


class Peers:
    """As `Workers`, for processes that are torchrun's to watch and to end."""

    def __init__(self, job: Job) -> None:
        ranks = job.config.tensor_parallel
        started = int(os.environ["WORLD_SIZE"])
        if ranks > started:
            raise SettingError(f"tensor_parallel={ranks}, but torchrun started {started} processes")
        self._shared = _shared_store()
        if self._shared.check(["in use"]):
            raise SettingError(
                "torchrun's ranks follow one engine at a time: close the other first"
            )
        self._shared.set("in use", "")
        self.store = _store_of_job(self._shared, self._shared.add("jobs", 1))
        self.store.set("job", pickle.dumps(job))  # type: ignore[arg-type]

    def ended(self) -> str | None:
        return None

    def kill(self) -> None:
        """Leave them running, since they go on to serve the next engine."""

    def close(self) -> None:
        self.store.set("called off", "")
        self._shared.delete_key("in use")


def _shared_store() -> "Store":
    import torch.distributed as dist

    store, _, _ = next(dist.rendezvous("env://"))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"batchline/{attempt}", store)


def _store_of_job(shared: "Store", number: int) -> "Store":
    import torch.distributed as dist

    return dist.PrefixStore(f"job {number}", shared)
