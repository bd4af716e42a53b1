"""Plants one fault of each kind. The tracer watches the interpreter, so these always interpret."""

import subprocess
import sys

import pytest
import torch
import triton.language as tl

from batchline_kernels.verification.tracer import MemoryFault, trace_launches


def copy(source, out, READ_SHIFT: tl.constexpr, WRITE_SHIFT: tl.constexpr, STRIDE: tl.constexpr):
    index = tl.program_id(0) * STRIDE + tl.arange(0, 8)
    tl.store(out + index + WRITE_SHIFT, tl.load(source + index + READ_SHIFT))


def traced_copy(source=None, programs=2, read_shift=0, write_shift=0, stride=8):
    from triton.runtime.interpreter import InterpretedFunction

    both = torch.arange(
        32.0
    )  # the output follows the input in memory, so a stray access hits a real tensor
    source, out = both[:16] if source is None else source, both[16:]
    with trace_launches() as trace:
        InterpretedFunction(copy)[(programs,)](source, out, read_shift, write_shift, stride)
    trace.assert_written(out)
    return trace


def test_a_correct_kernel_passes_and_its_bytes_are_counted():
    trace = traced_copy()
    assert (trace.total("loaded"), trace.total("stored"), len(trace.launches[0].programs)) == (
        64,
        64,
        2,
    )


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"read_shift": 1}, "loads outside"),
        ({"read_shift": 16}, "loads outside"),
        ({"source": torch.zeros(32)[::2]}, "loads outside"),
        ({"write_shift": -1}, "stores outside"),
        ({"programs": 1}, "8 of 16 output elements were never written"),
        ({"stride": 7}, "two programs write one address"),
    ],
)
def test_a_planted_fault_is_caught(fault, message):
    with pytest.raises(MemoryFault, match=message):
        traced_copy(**fault)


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
    assert "TRITON_INTERPRET=1" in subprocess.check_output(
        [sys.executable, "-c", script], text=True
    )
