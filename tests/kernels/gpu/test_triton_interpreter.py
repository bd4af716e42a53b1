import subprocess
import sys


def test_the_interpreter_can_be_chosen_after_triton_was_imported(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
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
