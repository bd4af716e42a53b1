"""Attention as the engine and the benchmarks launch it: 32:8 heads of size 128, and no LSE.

The GPU suite starts with these, which also fills Triton's cache for its later stages. The cases
that compile the most kernels come first.
"""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from batchline_kernels.gpu.attention.launch import Prepared
from batchline_kernels.verification.tolerance import assert_matches
from micro.problems import HEADS, Sharers, large_head_problems, shared_case
from support.kernel_checks import DEVICE, case_for, run

pytestmark = pytest.mark.slow  # in the interpreter

every_dtype = pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
SPLIT_CHUNKS = ([1500, 90, 40, 300], [37, 1, 40, 1])
UNSPLIT_CHUNKS = ([250, 33, 70, 1], [150, 1, 70, 1])
# (backend, kernel, (kv_lens, q_lens), whether a sequence is split)
LAUNCHES = {
    "mixed_attention-split": ("mixed", "chunked_prefill", SPLIT_CHUNKS, True),
    "chunked_prefill-split": ("triton", "chunked_prefill", SPLIT_CHUNKS, True),
    "paged_decode-split": ("triton", "paged_decode", ([1100, 1, 65], None), True),
    "mixed_attention-unsplit": ("mixed", "chunked_prefill", UNSPLIT_CHUNKS, False),
    "chunked_prefill-unsplit": ("triton", "chunked_prefill", UNSPLIT_CHUNKS, False),
    "paged_decode-unsplit": ("triton", "paged_decode", ([150, 1], None), False),
    "ragged_prefill": ("triton", "ragged_prefill", ([290, 1, 17], None), False),
}


def check(backend, kernel, lengths, is_split, **options):
    case = case_for(backend, kernel, *lengths, **HEADS, **options)
    with patch.object(Prepared, "run_once", autospec=True, side_effect=Prepared.run_once) as once:
        assert_matches(case, run(case, backend))
    plan = once.call_args.args[0].attend.keywords.get("plan")
    if is_split:
        assert plan.cu_splits.diff().max() > 1
    else:  # another compiled form, and not merely a plan of one split for each tile
        assert plan is None


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    "groups",
    [[Sharers(3, 1024, 5), Sharers(1, 0, 600)], [Sharers(3, 128, 5)]],
    ids=["split", "unsplit"],
)
def test_a_cascade(groups, dtype):
    case = shared_case(groups, **HEADS, dtype=getattr(torch, dtype), device=DEVICE)
    assert_matches(case.plain, case.prepared_in_triton()())


@every_dtype
@pytest.mark.parametrize("launch", LAUNCHES)
def test_blocks_of_16(launch, dtype):
    check(*LAUNCHES[launch], dtype=getattr(torch, dtype))


@pytest.mark.parametrize(
    ("launch", "options"),
    [
        ("chunked_prefill-split", {"block_size": 256}),
        ("paged_decode-split", {"block_size": 256}),
        ("paged_decode-split", {"block_size": 1}),
        ("paged_decode-split", {"kv_dtype": torch.int8}),
    ],
    ids=str,
)
def test_the_benchmarks_other_caches(launch, options):
    check(*LAUNCHES[launch], dtype=torch.bfloat16, **options)


@pytest.mark.parametrize("problem", large_head_problems("cpu"), ids=lambda each: each.name)
def test_large_heads(problem):
    """The timed shapes, on a long and a short sequence."""
    q_lens = problem.q_lens and problem.q_lens[:2]
    kv_lens = [150, 3] if problem.kernel == "ragged_prefill" else [600, 5]
    problem = problem._replace(kv_lens=kv_lens, q_lens=q_lens)
    case = problem.build(device=DEVICE, dtype=torch.bfloat16)
    assert_matches(case, run(case, "triton"))


@every_dtype
def test_prompts_with_the_engines_strides(dtype):
    """K follows Q in the rotated rows, and V follows both in the projection's."""
    lengths = [290, 1, 17]
    case = case_for("triton", "ragged_prefill", lengths, **HEADS, dtype=getattr(torch, dtype))
    q, k = torch.cat([case.q, case.k], dim=1).split([32, 8], dim=1)
    v = torch.cat([case.q, case.k, case.v], dim=1)[:, 40:]
    case = replace(case, q=q, k=k, v=v)
    assert_matches(case, run(case, "triton"))
