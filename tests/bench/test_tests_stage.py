"""The GPU suite's tests stage loses no traceback, and names the test that a crash cut short."""

import os
import re
import subprocess
import time
from textwrap import dedent

import pytest

from gpu_stages.kernel_tests import run_in_workers
from gpu_suite import SOURCES


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(SOURCES))

    def run(source, workers=1, arguments=()):
        (tmp_path / "test_planted.py").write_text(dedent(source))
        succeeded = run_in_workers(["test_planted.py", *arguments], workers, seconds=600)
        return succeeded, capfd.readouterr()

    return run


def started(log):
    return re.findall(r"running test_planted.py::(\S+)", log.out)


def test_workers_share_the_tests_and_run_each_once(run):
    source = """
        import pathlib, time, pytest

        @pytest.mark.parametrize("name", "ab")
        def test_meet(name):
            pathlib.Path(name).touch()
            while not (pathlib.Path("a").exists() and pathlib.Path("b").exists()):
                time.sleep(0.01)

        def test_skip():
            pytest.skip()
    """
    succeeded, log = run(source, workers=2)
    assert succeeded
    assert sorted(started(log)) == ["test_meet[a]", "test_meet[b]", "test_skip"]
    assert "2 passed, 1 skipped, 0 failed, 0 unfinished" in log.out


def test_a_failure_or_a_crash_costs_only_its_own_test(run):
    source = """
        import os, signal, sys

        def test_fail():
            sys.device_is_broken = True
            assert 6 * 7 == 41

        def test_crash():
            assert not hasattr(sys, "device_is_broken")
            os.kill(os.getpid(), signal.SIGKILL)

        def test_last():
            pass
    """
    succeeded, log = run(source)
    assert not succeeded
    assert started(log) == ["test_fail", "test_crash", "test_last"]
    assert "assert (6 * 7) == 41" in log.out
    assert "UNFINISHED, by a crash or the time-out: test_planted.py::test_crash" in log.out
    assert "1 passed, 0 skipped, 1 failed, 1 unfinished" in log.out


def test_a_time_out_keeps_tracebacks_and_shows_where_the_test_stood(run, tmp_path, monkeypatch):
    source = """
        import pathlib, time

        def test_fail():
            raise ValueError("an early failure")

        def test_hang():
            pathlib.Path("hanging").touch()
            time.sleep(600)

        def test_last():
            pass
    """
    wait = subprocess.Popen.wait

    def wait_until_it_hangs(worker, timeout=None):
        """The time runs out when the test hangs, however slow this machine is."""
        while timeout and worker.poll() is None:
            if (tmp_path / "hanging").exists():
                monkeypatch.setattr(time, "monotonic", lambda: float("inf"))
                raise subprocess.TimeoutExpired(worker.args, timeout)
            time.sleep(0.01)
        return wait(worker)

    monkeypatch.setattr(subprocess.Popen, "wait", wait_until_it_hangs)
    succeeded, log = run(source)
    assert not succeeded
    assert started(log) == ["test_fail", "test_hang"]
    assert log.out.index("ValueError: an early failure") < log.out.index("::test_hang")
    assert "The time ran out" in log.out
    assert "UNFINISHED, by a crash or the time-out: test_planted.py::test_hang" in log.out
    assert "in test_hang" in log.err  # its stack


def test_a_file_that_cannot_be_imported_fails_the_stage(run):
    succeeded, log = run("import no_such_package")
    assert not succeeded
    assert "No module named 'no_such_package'" in log.out


def test_a_selection_of_no_test_fails_the_stage(run):
    succeeded, _ = run("def test_one(): pass", arguments=["-k", "another"])
    assert not succeeded
