"""`chunked_prefill` with `parents`."""

import math
from dataclasses import replace

import pytest
import torch

import batchline_kernels
from batchline_kernels import cpu, reference
from batchline_kernels.gpu.attention.chunked_prefill import prepare_chunked_prefill
from batchline_kernels.options import Tile
from batchline_kernels.verification.cases import SHAPES, make_case, make_parents
from batchline_kernels.verification.tolerance import assert_matches
from batchline_kernels.verification.tracer import trace_launches
from support.kernel_checks import DEVICE, assert_is_textbook, case_for, module_of, verify
from support.textbook_attention import keys_of

KV_LENS = [40, 9, 3, 2, 30]
Q_LENS = [12, 9, 0, 4, 1]
FEATURES = {
    "plain": {},
    "window": {"window": 3},
    "alibi": {"alibi_slopes": torch.tensor([0.1, 0.2, 0.4, 0.8]), "window": 14},
    "sinks": {"sinks": torch.tensor([0.0, 3.0, -2.0, 1.0]), "kv_dtype": torch.int8},
}
every_backend = pytest.mark.parametrize("backend", ["reference", "cpu", "triton", "mixed"])
in_the_interpreter = pytest.mark.skipif(DEVICE != "cpu", reason="only it can be traced")


def tree_case(backend, shape, kv_lens=KV_LENS, q_lens=Q_LENS, **options):
    parents = make_parents(shape, q_lens)
    return case_for(backend, "chunked_prefill", kv_lens, q_lens, parents=parents, **options)


@pytest.mark.parametrize("features", FEATURES)
@pytest.mark.parametrize("shape", SHAPES)
def test_the_reference_is_textbook(shape, features):
    verify(tree_case("reference", shape, **FEATURES[features]), "reference")


def test_the_cpu_backend_is_textbook():
    case = tree_case("cpu", "random", window=3)
    assert_is_textbook(case, case.run(cpu))


@pytest.mark.parametrize(
    ("window", "means"),
    [
        (None, [7 / 3, 15 / 4, 19 / 3, 39 / 4, 79 / 5]),
        (2, [6 / 2, 12 / 2, 18 / 2, 36 / 2, 72 / 2]),
    ],
)
def test_a_tree_worked_out_on_paper(window, means):
    """Equal scores, so a token gives the mean of the values that it sees. 1 and 2 are cached."""
    parents = torch.tensor([-1, 0, -1, 0, 1], dtype=torch.int32)
    case = make_case("chunked_prefill", [7], [5], heads=1, kv_heads=1, dim=1, parents=parents)
    case.q.zero_()
    case.v[keys_of(case)] = torch.tensor([1.0, 2, 4, 8, 16, 32, 64]).view(7, 1, 1)
    assert case.run(reference, window=window).flatten().tolist() == pytest.approx(means)


def test_alibi_counts_by_depth():
    """The second root is one step from the cached key, though it is stored two from it."""
    parents = torch.tensor([-1, -1], dtype=torch.int32)
    case = make_case("chunked_prefill", [3], [2], heads=1, kv_heads=1, dim=1, parents=parents)
    case.q.zero_()
    case = replace(case, options=case.options | {"alibi_slopes": torch.tensor([math.log(2)])})
    _, lse = case.run_with_lse(reference)
    assert lse.exp().flatten().tolist() == pytest.approx([1.5, 1.5])


@every_backend
def test_a_chain_is_a_causal_chunk(backend):
    case = tree_case(backend, "chain", window=5)
    module = module_of(backend)
    torch.testing.assert_close(case.run(module), case.run(module, parents=None))


@every_backend
@pytest.mark.parametrize(
    ("parents", "message"),
    [
        ([-1, 1, 0, -1, 0], "token 1 of sequence 0 has parent 1"),
        ([-1, 2, 0, -1, 0], "token 1 of sequence 0 has parent 2"),
        ([-1, 0, 0, 0, 0], "token 0 of sequence 1 has parent 0"),
        ([-1, 0, 0, -1, 3], "token 1 of sequence 1 has parent 3"),  # an index into the whole of q
        ([-1, 0, -2, -1, 0], "token 2 of sequence 0 has parent -2"),
        ([-1, 0, 0, -1], r"must have shape \(5\)"),
        ([-1.0, 0, 0, -1, 0], "must be torch.int32"),
    ],
)
def test_bad_parents_are_refused(backend, parents, message):
    case = case_for(backend, "chunked_prefill", [9, 4], [3, 2], parents=torch.tensor(parents))
    with pytest.raises(ValueError, match=f"^parents .*{message}"):
        case.run(module_of(backend), check=case.q.is_cuda)


@pytest.mark.parametrize(
    ("backend", "shape", "features", "dtype"),
    [
        ("triton", "random", "plain", torch.bfloat16),
        ("triton", "deep", "window", torch.float32),
        ("triton", "binary", "alibi", torch.float16),
        ("triton", "drafted", "sinks", torch.float32),
        ("mixed", "roots", "alibi", torch.float32),
        ("mixed", "random", "window", torch.bfloat16),
    ],
    ids=str,
)
def test_triton_with_every_size_of_tile(backend, shape, features, dtype):
    lengths = ([*KV_LENS, 200], [*Q_LENS, 80])
    verify(tree_case(backend, shape, *lengths, dtype=dtype, **FEATURES[features]), backend)


@pytest.mark.parametrize("window", [None, 300])
def test_a_tree_whose_own_keys_are_split(window):
    """The last tiles are cut at key 256, and the tree begins at 240."""
    options = {"heads": 1, "kv_heads": 1, "tile": Tile(16, 128, 4, 1), "window": window}
    verify(tree_case("triton", "deep", [400], [160], **options), "triton")


@in_the_interpreter
def test_a_chain_beside_a_tree_costs_what_it_does_without_parents():
    q_lens = [300, 4]
    parents = torch.cat([make_parents("chain", [300]), make_parents("binary", [4])])
    case = make_case("chunked_prefill", [400, 90], q_lens, dtype=torch.float16, parents=parents)
    with trace_launches(checks=False) as plain:
        case.run(batchline_kernels, parents=None)
    with trace_launches(checks=False) as trees:
        assert_matches(case, case.run(batchline_kernels))
    assert trees.total("flops") == plain.total("flops")
    planned = trees.launches[0]
    assert planned.kernel == "plan_trees_kernel"
    assert planned.programs[0, 0, 0].stored == 4  # the chain's stem, and nothing for its tokens


def prepared(case, first_row=0, spare_rows=0, spare_seqs=0):
    """As the engine calls it: in a longer stream, and under a graph with spare rows and slots."""
    pad = torch.nn.functional.pad
    q = pad(case.q, (0, 0, 0, 0, first_row, spare_rows))
    offsets = case.cu_seqlens_q
    out = torch.zeros_like(q)
    call = prepare_chunked_prefill(
        q=q[first_row:],
        k_cache=case.k,
        v_cache=case.v,
        block_table=pad(case.pages.block_table, (0, 0, 0, spare_seqs)),
        kv_lens=pad(case.pages.kv_lens, (0, spare_seqs)),
        cu_seqlens_q=torch.cat([offsets, offsets[-1:].expand(spare_seqs)]),
        options={"parents": pad(case.options["parents"], (0, spare_rows))},
        first_row=first_row,
    )
    call(out, q, case.k, case.v)
    return out[first_row : first_row + len(case.q)]


def test_a_prepared_call_on_part_of_a_stream():
    case = tree_case("triton", "random")
    with trace_launches():
        assert_matches(case, prepared(case, first_row=3))


@in_the_interpreter
def test_four_drafts_in_a_graph_for_many_tokens_waste_little():
    case = tree_case("triton", "binary", [2052], [4], kv_heads=1, dim=128, dtype=torch.float16)
    with trace_launches(checks=False) as trace:
        assert_matches(case, prepared(case, spare_rows=252, spare_seqs=15))
    assert trace.total("flops") <= 1.15 * case.useful_flops()
    (attention,) = (each for each in trace.launches if each.kernel == "chunked_prefill_kernel")
    busy = [work for work in attention.programs.values() if work.flops]
    assert len(busy) >= 6
    assert sum(work.loaded for work in busy) <= 1.05 * case.minimum_bytes()


@pytest.mark.parametrize("bad", [-2, 2, 3, 10**6])
def test_a_bad_parent_that_the_host_did_not_read_gives_nan_in_its_own_chunk(bad, monkeypatch):
    """That is what a GPU does without `check`."""
    case = tree_case("triton", "binary", [9, 700, 8], [3, 4, 2], window=600)
    expected = case.run(reference)
    monkeypatch.setattr("batchline_kernels.validation.check_parents", lambda *arguments: None)
    case.options["parents"][3 + 2] = bad
    with trace_launches():
        out = case.run(batchline_kernels)
    expected[3:7] = torch.nan
    torch.testing.assert_close(out, expected, equal_nan=True)


def test_a_tree_is_causal():
    with pytest.raises(ValueError, match=r"^parents needs causal=True"):
        tree_case("reference", "chain").run(reference, causal=False)


@pytest.mark.parametrize("kernel", ["ragged_prefill", "paged_decode"])
def test_the_other_kernels_take_no_tree(kernel):
    with pytest.raises(TypeError, match="parents"):
        make_case(kernel, [1]).run(reference, parents=torch.tensor([-1]))
