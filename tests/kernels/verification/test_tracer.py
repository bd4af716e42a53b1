"""Plants one fault of each kind. The tracer watches the interpreter, so these always interpret."""

import pytest
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

from batchline_kernels.verification.tracer import MemoryFault, trace_launches


def copy(source, out, READ_SHIFT: tl.constexpr, WRITE_SHIFT: tl.constexpr, STRIDE: tl.constexpr):
    index = tl.program_id(0) * STRIDE + tl.arange(0, 8)
    tl.store(out + index + WRITE_SHIFT, tl.load(source + index + READ_SHIFT))


def traced_copy(source=None, programs=2, read_shift=0, write_shift=0, stride=8):
    # The output follows the input in memory, so a stray access hits a real tensor.
    neighbour, out = torch.arange(32.0).chunk(2)
    if source is None:
        source = neighbour
    with trace_launches() as trace:
        InterpretedFunction(copy)[(programs,)](
            source=source,
            out=out,
            READ_SHIFT=read_shift,
            WRITE_SHIFT=write_shift,
            STRIDE=stride,
        )
    trace.assert_written(out)
    return trace


def test_a_correct_kernel_passes_and_its_bytes_are_counted():
    trace = traced_copy()
    assert trace.total("loaded") == 64
    assert trace.total("stored") == 64
    assert len(trace.launches[0].programs) == 2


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
