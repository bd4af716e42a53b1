"""A rank other than 0: it loads its shard, and then does what rank 0's executor does.

On one machine it runs as `python -m batchline.runtime.ranks.worker FOLDER RANK DEVICE PARENT`.
Under torchrun every process runs the user's command: the other ranks stop where it first builds an
engine, follow each engine that rank 0 builds, and exit when it does. torch is loaded on demand.
"""

import atexit
import os
import pickle
import shutil
import sys
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from batchline.checks import SettingError
from batchline.runtime.ranks import LOST_ANOTHER, POLL_S, RankError, RankSetup

if TYPE_CHECKING:
    from torch.distributed import Store


def follow(store: "Store", rank: int, device_index: int, setup: RankSetup) -> None:
    """Repeat rank 0's calls until it closes. A failure first leaves its cause in the store."""
    import torch

    from batchline.runtime.backends import choose_backend
    from batchline.runtime.executor import ModelExecutor
    from batchline.runtime.ranks.connection import Connection

    connection = None
    try:
        backend = choose_backend(setup.config)
        if backend.on_gpu:
            torch.cuda.set_device(device_index)
        store.set(f"ready/{rank}", "")
        while not store.check(["connect"]):
            if store.check(["called off"]):
                return
            time.sleep(POLL_S)
        connection = Connection(store, rank, setup, backend.on_gpu)
        model, spec, config, _ = setup
        executor = ModelExecutor(model, config, backend, connection, spec, connection.capture)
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


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


def follow_unless_first() -> None:
    """Return on rank 0 and outside torchrun. Any other rank follows, and ends in SystemExit."""
    if not is_under_torchrun():
        return
    store = shared_store()
    rank = int(os.environ["RANK"])
    if rank == 0:
        atexit.register(store.set, "ended", "")
        return
    for number in count(1):
        own_store = store_of_engine(store, number)
        while not own_store.check(["setup"]):
            if store.check(["ended"]):
                raise SystemExit(0)
            time.sleep(POLL_S)
        setup: RankSetup = pickle.loads(own_store.get("setup"))
        if rank < setup.config.tensor_parallel:
            # One engine's failure is reported by rank 0, and a sweep then goes on to the next.
            with suppress(RankError, SettingError):
                follow(own_store, rank, int(os.environ["LOCAL_RANK"]), setup)


def shared_store() -> "Store":
    import torch.distributed as dist

    store, _, _ = next(dist.rendezvous("env://"))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"batchline/{attempt}", store)


def store_of_engine(shared: "Store", number: int) -> "Store":
    import torch.distributed as dist

    return dist.PrefixStore(f"engine {number}", shared)


def end_with(parent: int, folder: Path) -> None:
    """Exit once the parent has gone. One that is killed says nothing, but its id changes."""
    while os.getppid() == parent:
        time.sleep(4 * POLL_S)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(LOST_ANOTHER)


def main() -> int:
    folder = Path(sys.argv[1])
    rank, device_index, parent = map(int, sys.argv[2:])
    watcher = threading.Thread(target=end_with, args=(parent, folder), daemon=True)
    watcher.start()  # before the imports, which take seconds
    import torch.distributed as dist

    setup = pickle.loads((folder / "setup").read_bytes())
    try:
        follow(dist.FileStore(str(folder / "store")), rank, device_index, setup)
    except RankError:
        watcher.join(10 * POLL_S)  # in case it was the parent
        return LOST_ANOTHER
    except SettingError:  # rank 0 reports it
        return 2
    return 0


if __name__ == "__main__":
    os._exit(main())  # unloading torch takes a second, during which the others would wait
