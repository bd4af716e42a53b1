"""Batchline's process, whose modes are its dtypes, and the time spent in its compiled kernels.

All other time counts as Python's: the scheduler, and every small PyTorch or NumPy call.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from batchline import LLM
from batchline_kernels.cpu import linear, program
from cpu_engines.turns import Generate, Output, Setup, serve
from harness.models import generate_tokens
from harness.workloads import BenchRequest

# Our own kernels, and the matmuls that some machines take from PyTorch.
TIMED = (
    (program, "run_tasks"),
    (linear.OneDnnLinear, "__call__"),
    (linear.TorchLinear, "__call__"),
)


class KernelClock:
    """Adds up the seconds that the functions of TIMED take while it is running."""

    def __init__(self) -> None:
        self.seconds = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as patches:
            for owner, name in TIMED:
                patches.enter_context(patch.object(owner, name, self._timed(getattr(owner, name))))
            yield

    def _timed(self, function: Callable[..., object]) -> Callable[..., object]:
        def call(*arguments: object, **keywords: object) -> object:
            start = time.perf_counter()
            result = function(*arguments, **keywords)
            self.seconds += time.perf_counter() - start
            return result

        return call


def make_llm(setup: Setup) -> LLM:
    return LLM(
        setup.model,
        backend="cpu",
        dtype=setup.mode,
        max_num_seqs=setup.slots,
        chunk_size=setup.step_tokens,
    )


def load(setup: Setup) -> Generate:
    llm = make_llm(setup)

    def generate(requests: Sequence[BenchRequest]) -> Output:
        clock = KernelClock()
        with clock.running():
            tokens = generate_tokens(llm, requests)
        return Output(tokens, kernel_seconds=clock.seconds)

    return generate


if __name__ == "__main__":
    serve(load)
