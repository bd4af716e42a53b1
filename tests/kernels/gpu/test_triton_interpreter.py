import subprocess
import sys

import pytest

# Unmended, the float comparison fails on every Triton, the int one on 3.9, and the loop on 3.6.
OWN_KERNEL = """
import torch, triton
import triton.language as tl

@triton.jit
def fill(out, count, level):
    place = tl.arange(0, 4)
    for row in range(tl.load(count)):
        tl.store(out + 8 * row + place, 1, mask=(place < 3) & (tl.load(count) - row > 1))
        tl.store(out + 8 * row + 4 + place, 2, mask=(place < 2) & (tl.load(level) > row))

out = torch.zeros(3, 8, dtype=torch.int32)
fill[(1,)](out, torch.tensor([3]), torch.tensor([0.5]))
assert out.tolist() == [[1, 1, 1, 0, 2, 2, 0, 0], [1, 1, 1, 0, 0, 0, 0, 0], [0] * 8], out
"""
CHOSEN_BY_CALL = """
from batchline_kernels.gpu.interpreter import use_interpreter
use_interpreter()
"""
CHOSEN_BY_VARIABLE = """
import os
os.environ["TRITON_INTERPRET"] = "1"
import batchline_kernels
from batchline_kernels.verification import cases, tolerance
case = cases.make_case("paged_decode", [200], num_splits=2)
tolerance.assert_matches(case, case.run(batchline_kernels))
"""


@pytest.fixture(autouse=True)
def environment_without_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))


@pytest.mark.parametrize("choice", [CHOSEN_BY_CALL, CHOSEN_BY_VARIABLE], ids=["call", "variable"])
def test_scalars_may_bound_loops_and_go_into_masks(choice, tmp_path):
    script = tmp_path / "script.py"  # Triton reads a kernel's source from its file
    script.write_text(choice + OWN_KERNEL)
    subprocess.run([sys.executable, script], check=True)


def test_the_interpreter_can_be_chosen_after_triton_was_imported():
    script = """
import triton, batchline_kernels
from batchline_kernels.gpu.interpreter import use_interpreter
from batchline_kernels.verification import cases, tolerance
case = cases.make_case("paged_decode", [40])
try:
    case.run(batchline_kernels)
except ValueError as error:
    print(error)
use_interpreter()
tolerance.assert_matches(case, case.run(batchline_kernels))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "TRITON_INTERPRET=1" in printed
