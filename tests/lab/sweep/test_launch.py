"""Real points on one machine take turns."""

import json
import subprocess
import sys
from itertools import pairwise

import pytest

from batchline_lab.sweep.launch import alone_on_its_cores
from support.sweeps import COMMAND, QUIET, stored_points

OTHER_POINT = """
from batchline_lab.sweep.launch import alone_on_its_cores
with alone_on_its_cores(lambda: print("waits", flush=True)):
    print("runs")
"""
STAMPING_POLICY = """
import time
from batchline import Policy
class Stamps(Policy):
    def observe(self, step):
        with open({log!r}, "a") as file:
            print([time.time(), self.config.chunk_size], file=file)
        time.sleep(0.05)
"""


def test_a_point_waits_for_one_of_another_process(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with alone_on_its_cores(lambda: pytest.fail("nothing else runs")):
        other = subprocess.Popen([sys.executable, "-c", OTHER_POINT], stdout=subprocess.PIPE)
        assert other.stdout.readline() == b"waits\n"
        assert other.poll() is None
    assert other.communicate()[0] == b"runs\n"


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_a_launcher_runs_real_points_one_at_a_time(launcher, tiny_model, tmp_path):
    log = tmp_path / "steps.jsonl"
    (tmp_path / "stamps.py").write_text(STAMPING_POLICY.format(log=str(log)))
    point = ("study=single", *QUIET, f"model.path={tiny_model}", "workload.num_requests=2")
    grid = ("policy=stamps.py:Stamps", "chunk_size=64,128", "backend=reference", "output_dir=out")
    subprocess.run(
        [*COMMAND, *point, *grid, f"hydra/launcher={launcher}"], cwd=tmp_path, check=True
    )
    order = [size for _, size in sorted(map(json.loads, log.read_text().splitlines()))]
    assert sum(first != second for first, second in pairwise(order)) == 1

    # They had the whole machine, so the plain command reuses them.
    points = stored_points(tmp_path / "out")
    subprocess.run([*COMMAND, *point, *grid], cwd=tmp_path, check=True)
    assert stored_points(tmp_path / "out") == points
