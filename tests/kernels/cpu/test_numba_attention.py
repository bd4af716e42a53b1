from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from batchline_kernels.options import KERNELS, LATENT
from batchline_kernels.verification.cases import SHAPES, Pages, make_case, make_parents
from batchline_kernels.verification.problems import (
    any_latent_problem,
    any_problem,
    with_any_value_size,
)
from batchline_kernels.verification.scenarios import check_problem
from support.kernel_checks import Backend, every_kernel, run, verify

SINKS = torch.tensor([0.0, 3.0, -2.0, -torch.inf])


def test_prefill_rounds_little_on_wide_heads_with_large_scores():
    case = make_case(
        "chunked_prefill",
        kv_lens=[10, 98, 0],
        q_lens=[3, 55, 2],
        dim=256,
        block_size=256,
        kv_dtype=torch.float8_e4m3fn,
        scale=0.3,
        seed=113,
    )
    verify(case, "cpu")


@every_kernel
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "options",
    [{"window": 150, "sinks": SINKS}, {"causal": False}, {"causal": False, "lookahead": 3}],
    ids=["window-and-sinks", "not-causal", "lookahead"],
)
def test_long_and_short_chunks_together(kernel, dtype, options):
    verify(make_case(kernel, [700, 0, 131, 9], [70, 2, 16, 12], dtype=dtype, **options), "cpu")


@pytest.mark.parametrize("window", [None, 2, 20])
@pytest.mark.parametrize("shape", SHAPES)
def test_trees(shape, window):
    """The first crosses a KV split's end and has three tiles. The third lacks some keys."""
    q_lens = [40, 9, 4, 0, 1]
    parents = make_parents(shape, q_lens)
    case = make_case("chunked_prefill", [150, 9, 2, 3, 30], q_lens, parents=parents, window=window)
    verify(case, "cpu")


@pytest.mark.parametrize("window", [None, 100])
def test_a_short_chunk_gives_the_bits_of_its_tokens_decoded_in_turn(window):
    """Equal bits mean that verifying draft tokens cannot change a token."""
    chunk = make_case("chunked_prefill", [520], [16], heads=6, dim=80, window=window)
    kv_lens = torch.arange(505, 521, dtype=torch.int32)
    pages = Pages(chunk.pages.block_table.expand(16, -1), kv_lens)
    decodes = replace(chunk, kernel="paged_decode", pages=pages)
    assert torch.equal(run(chunk, "cpu"), run(decodes, "cpu"))


def without_gaps(problem):
    gaps = ("softcap", "alibi_slopes", "strided")
    return {name: value for name, value in problem.settings.items() if name not in gaps}


@settings(max_examples=30)
@given(st.randoms(), st.sampled_from((*KERNELS, "write_kv")))
def test_random_head_sizes(draw, kernel):
    problem = with_any_value_size(draw, any_problem(draw, kernel))
    sizes = {name: problem.settings[name] // 16 * 16 for name in ("dim", "value_dim")}
    check_problem(Backend("cpu"), problem.with_settings(without_gaps(problem) | sizes))


@settings(max_examples=30)
@given(st.randoms())
def test_random_latent_decodes(draw):
    problem = any_latent_problem(draw)
    check_problem(Backend("cpu"), problem.with_settings(without_gaps(problem)))


@pytest.mark.parametrize("kv_dtype", [None, torch.int8], ids=str)
def test_a_long_chunk_over_latents(kv_dtype):
    sizes = {"heads": 5, "dim": 576, "value_dim": 512}
    verify(make_case(LATENT, [200, 40], [70, 1], kv_dtype=kv_dtype, **sizes), "cpu")
