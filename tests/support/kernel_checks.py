"""Runs a kernel case on a backend, and holds it to an oracle that is not the code under test."""

from contextlib import ExitStack, contextmanager
from importlib import import_module
from unittest.mock import patch

import pytest
import torch

from batchline_kernels import reference
from batchline_kernels.gpu.emulation import emulated_arch
from batchline_kernels.options import KERNELS
from batchline_kernels.verification.cases import make_case
from batchline_kernels.verification.tolerance import assert_matches
from batchline_kernels.verification.tracer import trace_launches
from support.textbook_attention import textbook_attention

DEVICE = "cuda" if torch.cuda.is_available() and not emulated_arch() else "cpu"
INTERPRETED = DEVICE == "cpu" and not emulated_arch()
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
HAS_FP8 = (
    emulated_arch() != "sm_80" if DEVICE == "cpu" else torch.cuda.get_device_capability() >= (8, 9)
)
QUANTISED = (torch.int8, torch.float8_e4m3fn) if HAS_FP8 else (torch.int8,)
# Imported on demand: the GPU suite runs without Numba, and deselects the CPU backend's tests.
BACKENDS = {
    "triton": "batchline_kernels",
    "reference": "batchline_kernels.reference",
    "cpu": "batchline_kernels.cpu",
}

in_the_interpreter = pytest.mark.skipif(not INTERPRETED, reason="only the interpreter is traced")
IS_HOPPER = (
    emulated_arch() == "sm_90" if DEVICE == "cpu" else torch.cuda.get_device_capability() == (9, 0)
)
on_hopper = pytest.mark.skipif(not IS_HOPPER, reason="test_emulator.py runs Gluon from its PTX")
every_backend = pytest.mark.parametrize("backend", BACKENDS)
every_kernel = pytest.mark.parametrize("kernel", KERNELS)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
triton_and_cpu = pytest.mark.parametrize("backend", ["triton", "cpu"])
every_fast_dtype = pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        ("triton", torch.float32),
        ("triton", torch.float16),
        ("triton", torch.bfloat16),
        ("cpu", torch.float32),
        ("cpu", torch.float16),
        ("cpu", torch.bfloat16),
    ],
    ids=str,
)


def module_of(backend):
    return import_module("support.mixed_backend" if backend == "mixed" else BACKENDS[backend])


def device_of(backend):
    return "cpu" if backend == "cpu" else DEVICE


def case_for(backend, kernel, kv_lens, q_lens=None, **options):
    device = device_of(backend)
    for name, value in options.items():
        if isinstance(value, torch.Tensor):
            options[name] = value.to(device)
    return make_case(kernel, kv_lens, q_lens, device=device, **options)


def on_the_cpu_fast_path(problem):
    """Return the problem, less what the CPU backend leaves to the reference."""
    gaps = ("softcap", "alibi_slopes", "strided")
    kept = {name: value for name, value in problem.settings.items() if name not in gaps}
    return problem.with_settings(kept | {"dim": kept["dim"] // 16 * 16})


@contextmanager
def without_the_reference():
    """A backend that falls back would be compared with itself, so within the block that fails."""
    failure = AssertionError("the backend fell back to the reference")
    with ExitStack() as stack:
        for name in (*KERNELS, "write_kv", "latent_decode", "write_latent"):
            stack.enter_context(patch.object(reference, name, side_effect=failure))
        yield


def run(case, backend, **options):
    """The output of the backend's own code."""
    if backend == "reference":
        return case.run(reference, **options)
    with without_the_reference(), trace_launches() as trace:
        out = case.run(module_of(backend), **options)
    if backend == "triton":
        _assert_written(trace, out)
    return out


def verify(case, backend):
    """Checks the output and the LSE. Returns the output."""
    if backend == "reference":
        out, lse = case.run_with_lse(reference)
        assert_is_textbook(case, out, lse)
    elif backend == "cpu":
        with without_the_reference():
            out, lse = case.run_with_lse(module_of(backend))
        assert_matches(case, out, lse)
    else:
        with without_the_reference(), trace_launches() as trace:
            out, lse = case.run_with_lse(module_of(backend))
        _assert_written(trace, out)
        assert_matches(case, out, lse)
    return out


class Backend:
    """One of ours, as a subject of the package's checks. Layout changes no bit of its results."""

    def __init__(self, name):
        self.name = name
        self.device = device_of(name)

    def run(self, case):
        return run(case, self.name)

    def verify(self, case):
        return verify(case, self.name)

    def verify_variant(self, case, variant):
        assert torch.equal(self.run(variant), self.verify(case))

    def write(self, cache, k, v, slots):
        if self.name == "reference":
            cache.write(reference, k, v, slots)
            return
        with without_the_reference(), trace_launches():
            cache.write(module_of(self.name), k, v, slots)


def assert_is_textbook(case, out, lse=None):
    """For the reference, which the tolerance rule cannot judge. The case's values are near 1."""
    expected_out, expected_lse = textbook_attention(case)
    tolerance = 8 * torch.finfo(case.q.dtype).eps
    assert out.dtype == case.q.dtype
    torch.testing.assert_close(out.cpu().double(), expected_out, atol=tolerance, rtol=tolerance)
    if lse is not None:
        torch.testing.assert_close(lse.cpu().double(), expected_lse, atol=tolerance, rtol=tolerance)


def fp8_values():
    """Every finite e4m3 value from zero up, as float32."""
    return torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()


def _assert_written(trace, out):
    if INTERPRETED:  # only the interpreter can be traced
        trace.assert_written(out)
