"""A real point that lost its cores to other processes is neither ranked nor reused."""

import os
import subprocess
import sys
from itertools import count
from unittest.mock import patch

import pytest

from batchline_lab.measure.contention import ALLOW_BUSY, CoreUsage, was_busy
from batchline_lab.results.provenance import usable_cores
from support.sweeps import QUIET, column, sweep

SPIN = "import time\nwhile time.process_time() < 1.5: pass"


@pytest.fixture(autouse=True)
def checked(monkeypatch):
    monkeypatch.delenv(ALLOW_BUSY)


@pytest.mark.parametrize(
    ("cores", "threads", "wall_s", "others_s", "expected"),
    [
        pytest.param(2, 2, 60, 40, True, id="one rival"),
        pytest.param(64, 64, 60, 30, True, id="one rival among many threads"),
        pytest.param(2, 8, 60, 40, True, id="more threads than cores"),
        pytest.param(2, 8, 60, 0, False, id="more threads than cores, alone"),
        pytest.param(2, 2, 60, 3, False, id="daemons"),
        pytest.param(2, 2, 0.1, 0.05, False, id="too short to tell"),
        pytest.param(16, 4, 60, 700, False, id="rivals on the spare cores"),
        pytest.param(16, 4, 60, 780, True, id="past the spare cores"),
    ],
)
def test_only_needed_cores_count(cores, threads, wall_s, others_s, expected):
    before = CoreUsage(cores, wall_s=1000, others_s=500)
    after = CoreUsage(cores, wall_s=1000 + wall_s, others_s=500 + others_s)
    assert was_busy(before, after, threads) == expected


def test_a_reading_sees_another_process():
    before = CoreUsage.now(usable_cores())
    subprocess.run([sys.executable, "-c", SPIN], check=True)
    assert CoreUsage.now(usable_cores()).others_s - before.others_s > 1


def test_a_busy_point_is_left_out_and_runs_again(tiny_model, tmp_path, capsys):
    settings = ("study=single", f"model.path={tiny_model}", "workload=fixed", "block_size=8,16")
    settings += ("workload.num_requests=2", "workload.output_len=3", *QUIET)

    def run(others_s):
        """Each point takes two readings, a minute apart."""
        readings = (CoreUsage(1, *each) for each in zip(count(0, 60), others_s))
        with patch.object(CoreUsage, "now", lambda _: next(readings)):
            assert sweep(tmp_path, *settings) == 0
        return capsys.readouterr().out

    printed = run(others_s=[0, 30, 30, 30])
    assert column(tmp_path, "timing") == ["not a timing (busy machine)", "measured"]
    assert column(tmp_path, "best") == ["False", "True"]
    assert "other processes took cores from 1 of 2 points" in printed

    with patch.dict(os.environ, {ALLOW_BUSY: "1"}):
        printed = run(others_s=[0, 30])
    assert column(tmp_path, "timing") == ["measured", "measured"]
    assert printed.count("from an earlier run") == 1
    assert "other processes" not in printed


def test_an_engines_own_ranks_are_no_rivals(tiny_model, tmp_path):
    settings = ("study=single", f"model.path={tiny_model}", "workload=fixed", "tensor_parallel=1,2")
    settings += ("workload.num_requests=2", "workload.output_len=3", *QUIET)
    readings = (CoreUsage(1, seconds, seconds) for seconds in count(0, 60))
    with patch.object(CoreUsage, "now", lambda _: next(readings)):
        assert sweep(tmp_path, *settings) == 0
    assert column(tmp_path, "timing") == ["not a timing (busy machine)", "measured"]
