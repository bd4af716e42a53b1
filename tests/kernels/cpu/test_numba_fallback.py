"""Outside its fast path the CPU backend warns, and hands the whole call to the reference."""

import warnings

import pytest
import torch

from batchline_kernels import cpu
from batchline_kernels.verification.caches import poisoned_cache
from batchline_kernels.verification.cases import make_case
from support.kernel_checks import assert_is_textbook, every_kernel, verify

GAPS = [
    pytest.param("float64", {"dtype": torch.float64}, id="float64"),
    pytest.param("head sizes that are not a multiple of 16", {"dim": 24}, id="head-size"),
    pytest.param("softcap", {"softcap": 1.0}, id="softcap"),
    pytest.param("ALiBi", {"alibi_slopes": torch.tensor([0.1, 0.2, 0.4, 0.8])}, id="alibi"),
]


def windowed_case(kernel, **options):
    """Return a case whose window and scale change the result, so the reference must get them."""
    return make_case(kernel, [40, 0, 9], q_lens=[7, 0, 9], window=6, scale=0.1, **options)


def warns_of(gap):
    return pytest.warns(UserWarning, match=f"no fast path for {gap}, and uses the reference")


@every_kernel
@pytest.mark.parametrize(("gap", "options"), GAPS)
def test_a_gap_is_named_and_its_result_is_right(kernel, gap, options):
    case = windowed_case(kernel, **options)
    with warns_of(gap):
        out = case.run(cpu)
    assert_is_textbook(case, out)


@every_kernel
def test_the_reference_gives_the_lse_too(kernel):
    case = windowed_case(kernel, softcap=1.0)
    with warns_of("softcap"):
        out, lse = case.run_with_lse(cpu)
    assert_is_textbook(case, out, lse)


@pytest.mark.parametrize("kernel", ["chunked_prefill", "paged_decode"])
def test_a_strided_cache_keeps_its_scales(kernel):
    case = windowed_case(kernel, strided=True, kv_dtype=torch.int8)
    with warns_of("a strided cache"):
        out = case.run(cpu)
    assert_is_textbook(case, out)


@every_kernel
def test_a_huge_score_under_a_softcap(kernel):
    case = make_case(kernel, [5], scale=1.0, softcap=50.0)
    case.q.fill_(5000 / 32)
    case.k.fill_(1)
    with warns_of("softcap"):
        out = case.run(cpu)
    assert_is_textbook(case, out)


def test_the_warning_points_at_the_caller():
    case = make_case("paged_decode", [5])
    with warns_of("softcap") as caught:
        cpu.paged_decode(*case.arguments, softcap=3.0)
    assert [warning.filename for warning in caught] == [__file__]


def test_the_fast_path_does_not_warn():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*fast path")
        verify(windowed_case("paged_decode", kv_dtype=torch.int8), "cpu")


def test_verifying_the_fast_path_fails_on_a_case_that_falls_back():
    with warns_of("softcap"), pytest.raises(AssertionError, match="fell back to the reference"):
        verify(make_case("paged_decode", [5], softcap=3.0), "cpu")


@pytest.mark.parametrize(
    ("gap", "dtype", "interleaved"),
    [("float64", torch.float64, False), ("a strided cache", torch.float32, True)],
)
def test_a_write_outside_the_fast_path_keeps_its_scales_and_its_check(gap, dtype, interleaved):
    cache = poisoned_cache((2, 4, 1, 2), torch.int8, "cpu", interleaved)
    k = torch.tensor([[[254.0, -6.0]]], dtype=dtype)
    with warns_of(gap):
        cache.write(cpu, k, -2 * k, torch.tensor([6]))
    assert cache.k[1, 2, 0].tolist() == [127, -3]
    assert cache.v[1, 2, 0].tolist() == [-127, 3]
    assert cache.k_scale[1, 2, 0].item() == pytest.approx(2)
    assert cache.v_scale[1, 2, 0].item() == pytest.approx(4)
    with pytest.raises(ValueError, match=r"^slots must be distinct and below"):
        cpu.write_kv(
            k=k,
            v=k,
            k_cache=cache.k,
            v_cache=cache.v,
            slots=torch.tensor([8]),
            k_scale=cache.k_scale,
            v_scale=cache.v_scale,
            check=True,
        )
