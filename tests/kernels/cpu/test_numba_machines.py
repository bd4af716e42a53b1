"""The builds for other CPUs than this one."""

import os
import subprocess
import sys

import pytest

from batchline_kernels.cpu.machine import HAS_AVX512, IS_X86

AVX2_SCRIPT = """
import warnings
import torch
from batchline_kernels import cpu
from batchline_kernels.cpu import linear, machine
from batchline_kernels.verification import cases, tolerance
assert machine.LANES == 8
warnings.filterwarnings("error", ".*reference")  # which would be compared with itself
torch.manual_seed(0)
x = torch.randn(7, 40)
weight = torch.randn(50, 40).bfloat16().float()
out = linear.PackedLinear(weight, None, linear.Arena())(x)
torch.testing.assert_close(out, x @ weight.T, atol=1e-4, rtol=0)
case = cases.make_case("chunked_prefill", [150, 133], [40, 3], heads=6, window=90)
tolerance.assert_matches(case, *case.run_with_lse(cpu))
"""
# It compiles the kernel and runs nothing, as this CPU may lack the instruction.
ZEN_SCRIPT = """
import torch
from batchline_kernels.cpu import linear, matmul
linear.PackedLinear(torch.ones(4, 4).bfloat16(), None, linear.Arena())._program
(built,) = matmul.multiply_panels._compiled.values()
print(built._library.get_asm_str())
"""


def run_as(name, features, script, **environment):
    cpu = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, env=os.environ | cpu | environment, text=True)


@pytest.mark.skipif(not HAS_AVX512, reason="the other tests already run the narrow vectors")
def test_the_kernels_as_built_for_avx2():
    run_as("haswell", "+avx2,+fma,+f16c", AVX2_SCRIPT)


@pytest.mark.skipif(not IS_X86, reason="it compiles for the host's architecture")
def test_zen_4_gets_the_bfloat16_instruction(tmp_path):
    features = "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512bf16"
    code = run_as("znver4", features, ZEN_SCRIPT, NUMBA_CACHE_DIR=str(tmp_path))
    assert "vdpbf16ps" in code
    assert "vfmadd" not in code
