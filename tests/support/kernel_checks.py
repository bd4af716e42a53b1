"""Runs a kernel case on a backend and holds it to the tolerance rule."""

import warnings
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

import batchline_kernels
from batchline_kernels import reference
from batchline_kernels.verification.cases import make_case
from batchline_kernels.verification.tolerance import assert_matches
from batchline_kernels.verification.tracer import trace_launches

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
HAS_FP8 = DEVICE == "cpu" or torch.cuda.get_device_capability() >= (8, 9)
QUANTISED = (torch.int8, torch.float8_e4m3fn) if HAS_FP8 else (torch.int8,)
BACKENDS = {"triton": batchline_kernels, "reference": reference}
if find_spec("numba"):  # the GPU suite runs without it, and deselects the CPU backend's tests
    BACKENDS["cpu"] = import_module("batchline_kernels.cpu")
every_backend = pytest.mark.parametrize("backend", BACKENDS)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def device_of(backend):
    return "cpu" if backend == "cpu" else DEVICE


def case_for(backend, *arguments, **options):
    device = device_of(backend)
    options = {
        name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in options.items()
    }
    return make_case(*arguments, device=device, **options)


@contextmanager
def fallback_allowed():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the CPU backend has no fast path")
        yield


def run(case, backend="triton", **options):
    """In the interpreter, every address is checked and every output element must be written."""
    with trace_launches() as trace, fallback_allowed():
        result = case.run(BACKENDS[backend], **options)
    if backend == "triton" and DEVICE == "cpu":
        trace.assert_written(result[0] if isinstance(result, tuple) else result)
    return result


def verify(case, backend="triton"):
    """Returns the output. The CPU backend's fast path has no LSE, so none is asked of it."""
    result = (run(case, backend),) if backend == "cpu" else run(case, backend, return_lse=True)
    assert_matches(case, *result)
    return result[0]


def keys_of(case, seq=0):
    """Index of a sequence's keys, in order, into the case's K and V tensors."""
    if case.kernel == "ragged_prefill":
        start = sum(case.kv_lens[:seq])
        return (torch.arange(start, start + case.kv_lens[seq]),)
    position, block_size = torch.arange(case.kv_lens[seq]), case.arguments[1].shape[1]
    return case.arguments[3][seq].cpu()[position // block_size].long(), position % block_size
