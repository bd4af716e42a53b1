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
from batchline.runtime.graphs import Capture, Graphs
from batchline.runtime.ranks.job import Job, RankError
from batchline.runtime.ranks.team import Team
from batchline.runtime.ranks.torchrun import follow_unless_first, is_under_torchrun
from batchline.scheduling.plan import Plan

Result = TypeVar("Result")


class CheckedStep(NamedTuple):
    step: Submission
    team: Team

    def result(self) -> Executed:
        executed = self.step.result()
        self.team.check()  # aborting NCCL lets a step end, with wrong numbers
        return executed


class LeadingExecutor(ModelExecutor):
    def __init__(self, model: str, config: EngineConfig) -> None:
        follow_unless_first()
        spec = runnable_spec(model, config)  # refuses a shape before any process starts
        backend = choose_backend(config)
        # The others have no scheduler, so a policy need not be something that can be sent.
        sent = replace(config, policy="continuous", policy_args={}, measure_activations=False)
        job = Job(model, spec, sent, on_one_machine=not is_under_torchrun())
        sharing = config.tensor_parallel if job.on_one_machine else 1  # torchrun sets its own
        self._threads = max(1, torch.get_num_threads() // sharing)
        if backend.on_gpu and not job.on_one_machine:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))

        self.team = Team(job, backend.on_gpu, self._threads)
        weakref.finalize(self, self.team.close)  # also at exit
        with self._in_step_with_the_others():
            self._connection = self.team.connect()
            super().__init__(
                model=model,
                config=config,
                backend=backend,
                ranks=self._connection,
                spec=spec,
                capture=self._connection.capture,
            )

    def submit(self, plan: Plan) -> Submission:
        return CheckedStep(self._on_every_rank(super().submit, plan), self.team)

    def use_graphs(self, capture: Capture, narrow_up_to: int = 0) -> Graphs:
        return self._on_every_rank(super().use_graphs, capture, narrow_up_to)

    def warm_up(self) -> None:
        self._on_every_rank(super().warm_up, may_be_long=True)

    def close(self) -> None:
        self.team.close()

    def _on_every_rank(
        self, method: Callable[..., Result], *arguments: object, may_be_long: bool = False
    ) -> Result:
        self.team.check()
        with (
            nullcontext() if may_be_long else _ctrl_c_afterwards(),
            self._in_step_with_the_others(),
        ):
            self._connection.send((method.__name__, arguments))
            return method(*arguments)

    @contextmanager
    def _in_step_with_the_others(self) -> Iterator[None]:
        """A call that fails midway leaves the others waiting in it, so it ends them."""
        threads = torch.get_num_threads()
        torch.set_num_threads(self._threads)
        try:
            yield
        except BaseException as error:
            # When a rank is lost its graphs are destroyed, so a replay may be the first to fail.
            lost = isinstance(error, RankError) or (
                isinstance(error, RuntimeError) and self.team.failure
            )
            explained = self.team.explain(error) if lost else None
            self.team.close(between_calls=False)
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
    """So that the engine stays usable, as it does on one rank."""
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
