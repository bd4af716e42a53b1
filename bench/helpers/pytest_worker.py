"""A pytest plugin for one of several processes that take tests, in order, from a shared queue.

The queue is a folder, and a process claims a test by creating its file there. Each start, result
and traceback is printed when it happens, so a crash or a time-out loses none.
"""

import faulthandler
import os
import signal
import sys
import time
from pathlib import Path

import pytest

RUNNING = "running"
PASSED = "passed"
SKIPPED = "skipped"
FAILED = "FAILED"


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
