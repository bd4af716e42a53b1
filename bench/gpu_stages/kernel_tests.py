"""The GPU suite's tests stage: the kernel tests that matter most, on all cores, without xdist.

This module is also the pytest plugin of each worker process. Workers take tests, in order, from a
queue that is a folder: creating a test's file there claims it. Each start, result and traceback is
printed when it happens, so a crash or a time-out loses none.
"""

import faulthandler
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:  # a worker must import nothing of ours before the tests' conftest.py has run
    from gpu_stages.stage import Stage

# What later stages launch comes first, and then the rest of attention, which is slow to compile.
# The quick ones go last, so that no worker ends long after the rest.
KERNEL_TESTS = (
    "tests/kernels/gpu/test_launched_forms.py",
    "tests/kernels/hopper/test_hopper_launched_forms.py",
    "tests/kernels/verification/test_kernel_faults.py",
    "tests/kernels/gpu/test_fused_kernels.py",
    "tests/kernels/gpu/test_grouped_matmul.py",
    "tests/kernels/gpu/test_gumbel_max.py::test_the_kernel_picks_the_references_tokens",
    "tests/kernels/gpu/test_triton_cache_write.py",
    "tests/kernels/gpu/test_triton_casts.py",
)
OTHER_BACKENDS = "[cpu- or [reference-"
OTHER_DTYPES = "(torch.float32 or torch.float16) and not test_triton_casts"
UNUSUAL_SHAPES = "test_kernel_faults and (size or :1)"  # head sizes, block sizes and head ratios
SELECTION = f"not ({OTHER_BACKENDS} or ({OTHER_DTYPES}) or ({UNUSUAL_SHAPES}))"
TOY_SELECTION = "paged_decode-unsplit-bfloat16 or test_triton_casts"
RUNNING = "running"
PASSED = "passed"
SKIPPED = "skipped"
FAILED = "FAILED"
MAX_WORKERS = 14  # each holds a CUDA context
REPORTING_SECONDS = 3  # kept back, to name the unfinished tests before the suite ends the stage


def run_tests(stage: "Stage") -> None:
    stage.failed = not run_in_workers(
        arguments=["-k", TOY_SELECTION if stage.rehearse else SELECTION, *KERNEL_TESTS],
        workers=1 if stage.rehearse else min(MAX_WORKERS, len(os.sched_getaffinity(0))),
        seconds=stage.seconds_left() - REPORTING_SECONDS,
    )


def run_in_workers(arguments: Sequence[str], workers: int, seconds: float) -> bool:
    """Run the tests that pytest's arguments select. Return whether all ran, and none failed."""
    deadline = time.monotonic() + seconds
    with TemporaryDirectory() as folder, ThreadPoolExecutor(workers) as pool:
        queue = Path(folder)
        futures = [pool.submit(_keep_a_worker, arguments, queue, deadline) for _ in range(workers)]
        succeeded = [future.result() for future in futures]
        claims = [claim.read_text().partition(" ") for claim in queue.iterdir()]

    if time.monotonic() >= deadline:
        print("The time ran out. A test that is not named above did not start.")
    for outcome, _, test in claims:
        if outcome == RUNNING:
            print(f"UNFINISHED, by a crash or the time-out: {test}")
        elif outcome == FAILED:
            print(f"{FAILED}: {test}")
    counts = Counter(outcome for outcome, _, _ in claims)
    print(
        f"{counts[PASSED]} passed, {counts[SKIPPED]} skipped, "
        f"{counts[FAILED]} failed, {counts[RUNNING]} unfinished"
    )
    return all(succeeded) and not counts[RUNNING]


def _keep_a_worker(arguments: Sequence[str], queue: Path, deadline: float) -> bool:
    """Replace a worker that fails or crashes, for as long as the queue moves."""
    succeeded = True
    while True:
        claimed = len(os.listdir(queue))
        if _run_worker(arguments, queue, seconds=deadline - time.monotonic()):
            return succeeded
        succeeded = False
        if time.monotonic() >= deadline or len(os.listdir(queue)) == claimed:
            return False


def _run_worker(arguments: Sequence[str], queue: Path, seconds: float) -> bool:
    command = [sys.executable, "-m", "pytest", "-p", __name__, f"--queue={queue}"]
    command += ["-p", "no:cacheprovider", "--capture=no", "--tb=short", "-qq", "--no-summary"]
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the machine's own plugins may be slow, or broken
    }
    worker = subprocess.Popen([*command, *arguments], env=environment)
    try:
        return worker.wait(seconds) == 0
    except subprocess.TimeoutExpired:
        worker.terminate()
        worker.wait()
        return False


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--queue", type=Path, required=True, help="the folder of claimed tests")


def pytest_configure(config: pytest.Config) -> None:
    faulthandler.register(signal.SIGTERM, chain=True)  # a time-out shows where the test stood
    config.pluginmanager.register(Worker(config.getoption("--queue")))


class Worker:
    def __init__(self, queue: Path) -> None:
        self._queue = queue
        self._outcome = PASSED

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        """Stop at a failure, since a fault on the device would fail every later test here."""
        for index, item in enumerate(session.items):
            claim = self._queue / str(index)
            try:
                claim.touch(exist_ok=False)
            except FileExistsError:
                continue
            self._run(item, claim)
            if self._outcome == FAILED:
                break
        return True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._outcome = FAILED
            _log(f"traceback of {report.nodeid}\n{report.longreprtext}")
        elif report.skipped:
            self._outcome = SKIPPED

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            _log(f"{FAILED} to collect {report.nodeid}\n{report.longreprtext}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self) -> tuple[str, str, str]:
        """Silence pytest's own dots, which would land inside other workers' lines."""
        return "", "", ""

    def _run(self, item: pytest.Item, claim: Path) -> None:
        claim.write_text(f"{RUNNING} {item.nodeid}")
        _log(f"{RUNNING} {item.nodeid}")
        self._outcome = PASSED
        start = time.monotonic()
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        claim.write_text(f"{self._outcome} {item.nodeid}")
        _log(f"{self._outcome} {item.nodeid} in {time.monotonic() - start:.1f} s")


def _log(text: str) -> None:
    """Write in one call, so that the lines of two workers do not mingle."""
    sys.stdout.write(f"[{os.getpid()}] {text}\n")
    sys.stdout.flush()
