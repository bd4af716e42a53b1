import os
import subprocess
import sys

import pytest

SCRIPT = """
import multiprocessing
import torch
from batchline_kernels.cpu import follow_torch_threads, program, rowwise

def work():
    out = torch.empty(4, 16)
    program.run(rowwise.Gate(out, torch.ones(4, 32), stride=32, rows=4, width=16).call())
    return out.tolist(), torch.ones(2**20).exp().sum().item(), follow_torch_threads()

expected = work()
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(work).get(60) == expected == work()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks by default")
def test_kernels_and_pytorch_keep_their_threads_in_a_forked_worker():
    variables = {"OMP_NUM_THREADS": "2", "NUMBA_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}
    subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | variables, check=True)
