"""Rank 0's executor. Whatever it is asked to do, it first asks of the other ranks."""

import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch

from batchline.config import EngineConfig
from batchline.engine import Executed, Submission
from batchline.runtime.backends import choose_backend
from batchline.runtime.executor import ModelExecutor, runnable_spec
from batchline.runtime.graphs.runner import Capture, GraphRunner
from batchline.runtime.ranks import RankError, RankSetup
from batchline.runtime.ranks.followers import Followers
from batchline.runtime.ranks.worker import follow_unless_first, is_under_torchrun
from batchline.scheduling.plan import Plan

Result = TypeVar("Result")


class CheckedStep(NamedTuple):
    step: Submission
    followers: Followers

    def result(self) -> Executed:
        executed = self.step.result()
        self.followers.check()  # aborting NCCL lets a step end, with wrong numbers
        return executed


class LeadingExecutor(ModelExecutor):
    def __init__(self, model: str, config: EngineConfig) -> None:
        follow_unless_first()
        spec = runnable_spec(model, config)  # refuses a shape before any process starts
        backend = choose_backend(config)
        # The others have no scheduler, so a policy need not be something that can be sent.
        sent = replace(config, policy="continuous", policy_args={}, measure_activations=False)
        setup = RankSetup(model, spec, sent, on_one_machine=not is_under_torchrun())
        sharing = config.tensor_parallel if setup.on_one_machine else 1  # torchrun sets its own
        self._threads = max(1, torch.get_num_threads() // sharing)
        if backend.on_gpu and not setup.on_one_machine:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))

        self.followers = Followers(setup, backend.on_gpu, self._threads)
        weakref.finalize(self, self.followers.close)  # also at exit
        with self._in_step_with_the_others():
            self._connection = self.followers.connect()
            capture = self._connection.capture
            super().__init__(model, config, backend, self._connection, spec, capture)

    def submit(self, plan: Plan) -> Submission:
        return CheckedStep(self._on_every_rank(super().submit, plan), self.followers)

    def use_graphs(self, capture: Capture) -> GraphRunner:
        return self._on_every_rank(super().use_graphs, capture)

    def warm_up(self) -> None:
        self._on_every_rank(super().warm_up, may_be_long=True)

    def close(self) -> None:
        self.followers.close()

    def _on_every_rank(
        self, method: Callable[..., Result], *arguments: object, may_be_long: bool = False
    ) -> Result:
        self.followers.check()
        with (
            nullcontext() if may_be_long else _ctrl_c_afterwards(),
            self._in_step_with_the_others(),
        ):
            self._connection.send((method.__name__, arguments))
            return method(*arguments)

    @contextmanager
    def _in_step_with_the_others(self) -> Iterator[None]:
        """Run a call that all ranks make. If it fails, end the others, which would wait in it."""
        threads = torch.get_num_threads()
        torch.set_num_threads(self._threads)
        try:
            yield
        except BaseException as error:
            # When a rank is lost its graphs are destroyed, so a replay may be the first to fail.
            lost = isinstance(error, RankError) or (
                isinstance(error, RuntimeError) and self.followers.failure
            )
            explained = self.followers.explain(error) if lost else None
            self.followers.close(between_calls=False)
            if explained:
                raise explained from None
            raise
        finally:
            torch.set_num_threads(threads)


def open_executor(model: str, config: EngineConfig) -> ModelExecutor:
    kind = ModelExecutor if config.tensor_parallel == 1 else LeadingExecutor
    return kind(model, config)


@contextmanager
def _ctrl_c_afterwards() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends, so that the engine stays usable, as on one rank."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pressed = []
    handler = signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed:
            signal.raise_signal(signal.SIGINT)
