from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from batchline_kernels import reference
from batchline_kernels.verification.problems import any_problem
from batchline_kernels.verification.tolerance import assert_matches
from batchline_kernels.verification.tracer import trace_launches
from support.kernel_checks import (
    QUANTISED,
    case_for,
    device_of,
    every_backend,
    in_the_interpreter,
    module_of,
    on_the_cpu_fast_path,
    run,
    triton_and_cpu,
    verify,
)


def selecting(case, lists):
    """Select these blocks, and poison the rest of each head's."""
    selected = torch.tensor(lists, dtype=torch.int32, device=case.q.device)
    selected = selected.view(len(case.q), case.k.shape[2], -1 if selected.numel() else 0)
    k, v = case.k.clone(), case.v.clone()
    for seq, length in enumerate(case.kv_lens):
        for head, own in enumerate(selected[seq].tolist()):
            for position in set(range(-(-length // k.shape[1]))) - set(own):
                block = case.pages.block_table[seq, position]
                k[block, :, head] = v[block, :, head] = torch.nan if k.is_floating_point() else 127
    return replace(case, k=k, v=v, options=case.options | {"selected_blocks": selected})


def test_the_reference_attends_to_the_selected_keys_alone():
    case = case_for("reference", "paged_decode", [70], heads=2, kv_heads=2)
    out = selecting(case, [[[4, -1, 1], [-1, 0, -1]]]).run(reference)
    blocks = case.pages.block_table[0]
    for head, keys in enumerate([[*range(16, 32), *range(64, 70)], [*range(16)]]):
        keys = torch.tensor(keys)
        k, v = (each[blocks[keys // 16], keys % 16, head] for each in (case.k, case.v))
        torch.testing.assert_close(out[0, head], (k @ case.q[0, head] / 32**0.5).softmax(0) @ v)


def test_all_the_blocks_in_any_order_give_dense_attention():
    case = case_for("triton", "paged_decode", [600, 20])
    shuffled = torch.rand(2, 2, 38).argsort().tolist()  # the short one lists blocks that it lacks
    assert_matches(case, run(selecting(case, shuffled), "triton"))


@pytest.mark.parametrize("lists", [[[[-1, -1]] * 2] * 2, []], ids=["skipped", "empty"])
@triton_and_cpu
def test_no_block_gives_zeros(backend, lists):
    assert not verify(selecting(case_for(backend, "paged_decode", [40, 0]), lists), backend).any()


@triton_and_cpu
@settings(max_examples=15)
@given(draw=st.randoms())
def test_random_selections_with_every_other_option(backend, draw):
    names = tuple(str(dtype).removeprefix("torch.") for dtype in QUANTISED)
    problem = any_problem(draw, "paged_decode", names)
    case = (on_the_cpu_fast_path(problem) if backend == "cpu" else problem).build(
        device_of(backend)
    )
    width = case.pages.block_table.shape[1]
    count = draw.randint(1, min(width, 30) + 2)
    rows = len(case.q) * case.k.shape[2]
    lists = [draw.sample([*range(width), -1, -1], count) for _ in range(rows)]
    verify(selecting(case, lists), backend)


@in_the_interpreter
def test_only_the_selected_blocks_are_read_and_a_long_selection_is_split():
    case = case_for("triton", "paged_decode", [4000, 100], kv_heads=1, dim=128, dtype=torch.float16)
    lists = [[list(range(0, 250, 4))], [[-1] * 61 + [0, 5]]]
    with trace_launches(checks=False) as trace:
        run(selecting(case, lists), "triton")
    assert 1 < trace.total("loaded") / (2 * 65 * case.k[0].nbytes) < 1.05
    assert sum(work.flops > 0 for work in trace.launches[1].programs.values()) == 4 + 1


@every_backend
@pytest.mark.parametrize(
    ("lists", "message"),
    [([[[0]]], "must have shape"), ([[[0, 0], [1, 2]]], "twice"), ([[[3], [0]]], "from 0 to 2")],
)
def test_a_bad_selection_is_refused(backend, lists, message):
    case = case_for(backend, "paged_decode", [40], selected_blocks=torch.tensor(lists), check=True)
    with pytest.raises(ValueError, match=f"selected_blocks.*{message}"):
        case.run(module_of(backend))
