import inspect

import pytest
import torch

import batchline_kernels
from batchline_kernels import reference
from batchline_kernels.options import KERNELS
from support.kernel_checks import case_for, every_backend, module_of, triton_and_cpu

NAMES = ("q", "k_cache", "v_cache", "block_table", "kv_lens", "cu_seqlens_q")


def call_altered(backend, name, change, **options):
    """A chunked prefill that is valid but for a change to one argument."""
    case = case_for(backend, "chunked_prefill", [20, 3], [4, 3])
    arguments = dict(zip(NAMES, case.arguments, strict=True))
    arguments[name] = change(arguments[name])
    module_of(backend).chunked_prefill(**arguments, **options)


@every_backend
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("q", lambda x: x[0]),
        ("q", lambda x: x[:, :3]),
        ("q", lambda x: x.long()),
        ("k_cache", lambda x: x.half()),
        ("k_cache", lambda x: x[..., :16]),
        ("k_cache", lambda x: x.to("meta")),
        ("v_cache", lambda x: x[1:]),
        ("v_cache", lambda x: x.mT.contiguous().mT),
        ("block_table", lambda x: x[:1]),
        ("block_table", lambda x: x.float()),
        ("kv_lens", lambda x: x.tolist()),
        ("cu_seqlens_q", lambda x: x[:0]),
    ],
)
def test_a_bad_argument_is_named(backend, name, change):
    with pytest.raises(ValueError, match=f"^{name} "):
        call_altered(backend, name, change)


@every_backend
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("kv_lens", lambda x: x + 100),
        ("kv_lens", lambda x: -x),
        ("block_table", lambda x: x + 100),
        ("block_table", lambda x: -x),
        ("cu_seqlens_q", lambda x: x.flip(0)),
    ],
)
def test_the_opt_in_check_reads_lengths_and_block_ids(backend, name, change):
    with pytest.raises(ValueError, match=f"^{name} "):
        call_altered(backend, name, change, check=True)


@pytest.mark.parametrize(
    "options",
    [
        {"window": 0},
        {"softcap": -1.0},
        {"scale": 0.0},
        {"lookahead": 3},
        {"sinks": torch.ones(3)},
        {"k_scale": torch.ones(1)},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    (name,) = options
    case = case_for("triton", "paged_decode", [5], **options)
    with pytest.raises(ValueError, match=f"^{name} "):
        case.run(batchline_kernels)


def test_an_option_of_another_kernel_is_refused():
    case = case_for("triton", "ragged_prefill", [5])
    with pytest.raises(TypeError, match="num_splits"):
        case.run(batchline_kernels, num_splits=2)


def test_a_quantised_cache_needs_its_scales():
    case = case_for("triton", "paged_decode", [5], kv_dtype=torch.int8)
    with pytest.raises(ValueError, match=r"^v_scale"):
        case.run(batchline_kernels, v_scale=None)


@triton_and_cpu
@pytest.mark.parametrize("name", [*KERNELS, "write_kv"])
def test_every_backend_has_the_references_signature(backend, name):
    expected = inspect.signature(getattr(reference, name))
    assert inspect.signature(getattr(module_of(backend), name)) == expected
