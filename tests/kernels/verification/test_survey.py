"""Right files pass, and each planted fault is found and made small. All on the CPU."""

import pytest
import torch
import triton

from batchline_kernels.kernel_file import ARGUMENTS, KernelFile, KernelFileError
from batchline_kernels.verification.problems import Problem, shrink
from batchline_kernels.verification.survey import (
    FileSubject,
    Outcome,
    ScoreModSubject,
    Survey,
    Wrong,
)
from support.kernel_files import APPROXIMATE, EXAMPLE, PLAIN, SCORE_MOD, WRAPPER, save

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="they switch to the interpreter")
TRITON = EXAMPLE.read_text()
ONE_HEAD = {"heads": 1, "kv_heads": 1}


def attempt_on(path):
    return FileSubject(KernelFile(path, interpret=True), "cpu").attempt


def surveyed(path, kernel, cases=5):
    survey = Survey(kernel, attempt_on(path))
    survey.run(cases)
    return survey


def smallest_failure(path, kernel):
    attempt = attempt_on(path)
    with pytest.raises(Wrong) as caught:
        Survey(kernel, attempt).run(random_cases=5)
    smallest = shrink(caught.value.problem, lambda each: attempt(each).verdict == "wrong")
    again = attempt(Problem.from_json(smallest.to_json()))
    assert again.verdict == "wrong"
    return smallest, again.reason


@pytest.mark.parametrize("kernel", ARGUMENTS)
def test_a_right_file_passes_and_what_it_declines_is_listed(tmp_path, kernel):
    survey = surveyed(save(tmp_path, PLAIN), kernel)
    assert survey.right["random cases"] == 5
    assert survey.right["known faults"] >= 9
    not_covered = {name for names in survey.not_covered.values() for name in names}
    assert ("cu_seqlens_k" if kernel == "ragged_prefill" else "kv_dtype=int8") in not_covered
    assert "window" not in not_covered


@pytest.mark.parametrize(
    ("kernel", "edit", "kv_lens", "settings", "reason"),
    [
        ("ragged_prefill", ("behind < 0", "behind < -1"), [2], ONE_HEAD, "off by"),
        ("paged_decode", ("behind < 0", "behind < 1"), [1], ONE_HEAD, "off by"),
        (
            "paged_decode",
            (
                "    block_size = cache.shape[1]",
                "    block_size = cache.shape[1]\n    row = row - (block_size == 48) * 1",
            ),
            [1],
            ONE_HEAD | {"block_size": 48},
            "off by nan",
        ),
        (
            "paged_decode",
            ("lengths, window=None):", "lengths, window=None, **ignored):"),
            [1],
            ONE_HEAD | {"kv_dtype": "int8"},
            "off by",
        ),
        (
            "paged_decode",
            ("    return out\n", "    query.zero_()\n    return out\n"),
            [1],
            ONE_HEAD,
            "inputs",
        ),
        ("chunked_prefill", ("lengths.tolist()", "lengths.tolist()[:1]"), [1, 1], ONE_HEAD, "nan"),
        ("write_kv", ("slots >= 0", "slots >= -1"), [4], ONE_HEAD, "differs"),
    ],
    ids=[
        "sees ahead",
        "misses itself",
        "one block size",
        "ignores options",
        "changes q",
        "leaves rows",
        "skips nothing",
    ],
)
def test_a_wrong_plain_file_fails_on_a_small_case(
    tmp_path, kernel, edit, kv_lens, settings, reason
):
    smallest, found = smallest_failure(save(tmp_path, PLAIN, *edit), kernel)
    assert (smallest.kv_lens, smallest.settings) == (kv_lens, settings)
    assert reason in found


DROPS_PARENTS = """
from batchline_kernels import reference

def chunked_prefill(q, k_cache, v_cache, block_table, kv_lens, cu_seqlens_q, **options):
    options.pop("parents", None)
    return reference.chunked_prefill(
        q, k_cache, v_cache, block_table, kv_lens, cu_seqlens_q, **options
    )
"""


def test_a_function_whose_signature_lacks_parents_declines_trees(tmp_path):
    problem = Problem("chunked_prefill", [3], settings={"parents": "binary"})
    outcome = attempt_on(save(tmp_path, PLAIN))(problem)
    assert outcome == Outcome("declined", "its signature lacks parents")


def test_a_function_that_takes_any_option_and_drops_parents_fails(tmp_path):
    path = save(tmp_path, DROPS_PARENTS)
    smallest, _ = smallest_failure(path, "chunked_prefill")
    assert (smallest.q_lens, smallest.settings) == ([3], ONE_HEAD | {"parents": "binary"})


def test_an_int32_offset_in_plain_pytorch(tmp_path):
    path = save(tmp_path, PLAIN, ".long()", " * cache.stride(0) // cache.stride(0)")
    smallest, _ = smallest_failure(path, "paged_decode")
    assert smallest.scenario == "far_block"


def test_a_copy_of_the_whole_cache_is_not_covered_and_fills_no_memory(tmp_path):
    survey = surveyed(
        save(tmp_path, PLAIN, "return cache[", "return cache.clone()["), "paged_decode", 0
    )
    assert survey.not_covered["it copies the whole cache, which is too large"] == [
        "block id 131072"
    ]


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (("keys < kv_len", "keys < kv_len - 1"), "off by"),
        (("block_size, live, 0)", "block_size)"), "loads outside"),
        (("decode[seqs, heads]", "decode[seqs, heads, 2]"), "two programs write one address"),
        (("    kv_len = tl", "    tl.load(out)\n    kv_len = tl"), "another program stores"),
    ],
    ids=["mask", "past the table", "two writers", "reads another's store"],
)
def test_a_wrong_triton_file_fails_on_one_key(tmp_path, edit, reason):
    smallest, found = smallest_failure(save(tmp_path, TRITON, *edit), "paged_decode")
    assert smallest.kv_lens == [1]
    assert reason in found


def test_an_int32_offset_in_triton(tmp_path):
    attempt = attempt_on(save(tmp_path, TRITON, "live, 0).to(tl.int64)", "live, 0)"))
    near = Problem("paged_decode", [16], settings={"heads": 8, "kv_heads": 8, "dim": 128})
    assert attempt(near).verdict == "right"
    far = attempt(Problem("paged_decode", [16], settings=near.settings, scenario="far_block"))
    assert far.verdict == "wrong"
    assert "loads outside" in far.reason


@pytest.mark.parametrize("block_pointer", [False, True])
def test_a_kernel_written_for_a_gpu_alone_is_interpreted_rightly(tmp_path, block_pointer):
    """The kernel has autotuning, an atomic, and a bfloat16 product."""
    query = "q + row"
    if block_pointer:
        if tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9):
            pytest.skip("Triton 3.9 removed block pointers")
        query = "tl.make_block_ptr(q + tl.min(row), (DIM,), (1,), (0,), (DIM,), (0,))"
    path = save(
        tmp_path,
        TRITON,
        "@triton.jit",
        "@triton.autotune([triton.Config({}, 2), triton.Config({}, 4)], ['DIM'])\n@triton.jit",
        "tl.load(q + row)",
        f"tl.load({query})",
        "tl.sum(weights[:, None] * values, axis=0)",
        "tl.sum(tl.dot(weights[None, :].to(values.dtype), values), axis=0)",
        "    kv_len = tl",
        "    tl.atomic_add(kv_lens + seq, 0)\n    kv_len = tl",
    )
    problem = Problem("paged_decode", [70, 5], settings={"dtype": "bfloat16"})
    assert attempt_on(path)(problem) == Outcome("right")


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("start + tl.arange(0, 64)", "tl.multiple_of(start, 64) + tl.arange(0, 64)", "right"),
        ("start + tl.arange(0, 64)", "tl.multiple_of(start, 128) + tl.arange(0, 64)", "wrong"),
        ("start + tl.arange(0, 64)", "tl.multiple_of(start + tl.arange(0, 64), 64)", "right"),
        ("tl.load(k + tile,", "tl.load(tl.multiple_of(k + tile, [16, 16]),", "right"),
        ("tl.load(q + row)", "tl.load(q + tl.multiple_of(row, 2 * DIM))", "wrong"),
    ],
)
def test_a_hint_is_checked_at_the_start_of_each_run(tmp_path, old, new, verdict):
    outcome = attempt_on(save(tmp_path, TRITON, old, new))(Problem("paged_decode", [70, 5]))
    assert outcome.verdict == verdict
    assert outcome.reason.startswith("a false hint") == (verdict == "wrong")


@pytest.mark.parametrize(
    ("source", "launches"),
    [(TRITON, True), (WRAPPER, True), (f"import triton\n{PLAIN}", False)],
    ids=["its own kernel", "another module's kernel", "only an import"],
)
def test_a_file_uses_triton_once_it_launches_a_kernel(tmp_path, source, launches):
    file = KernelFile(save(tmp_path, source), interpret=True)
    assert FileSubject(file, "cpu").attempt(Problem("paged_decode", [5])).verdict == "right"
    assert file.interpreted == launches


def test_a_function_for_one_shape_is_checked_on_that_shape(tmp_path):
    only = (
        "    if query.shape[2] != 128 or query.dtype != torch.float16:\n"
        "        raise NotImplementedError\n"
    )
    survey = surveyed(
        save(tmp_path, PLAIN, "    offsets = range", only + "    offsets = range"), "paged_decode"
    )
    assert survey.base == {"dim": 128, "dtype": "float16"}
    assert survey.right["random cases"] == 5


@pytest.mark.parametrize(("rounding", "verdict"), [("round", "right"), ("trunc", "wrong")])
def test_a_quantised_write_may_differ_in_its_last_bit_only(tmp_path, rounding, verdict):
    source = f"""
def write_kv(k, v, k_cache, v_cache, slots, k_scale, v_scale):
    for rows, cache, scales in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        rows, kept = rows[slots >= 0], slots[slots >= 0]
        scale = (rows.abs().amax(-1) / 127).clamp(min=1e-20)
        cache.flatten(0, 1)[kept] = (rows / scale[..., None]).{rounding}().to(cache.dtype)
        scales.flatten(0, 1)[kept] = scale
"""
    path = save(tmp_path, source, "k_scale, v_scale):", "k_scale=None, v_scale=None):")
    problem = Problem("write_kv", [40], settings={"kv_dtype": "int8"})
    assert attempt_on(path)(problem).verdict == verdict


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def decode(): ...", "defines none of"),
        ("raise OSError('no GPU')", "raised on import: OSError"),
        ("import sys; sys.exit(0)", "raised on import: SystemExit"),
        ("def paged_decode(", "SyntaxError"),
        ("def paged_decode(q, k): ...", "must be a function of"),
        ("paged_decode = 3", "must be a function of"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(tmp_path, source, message):
    with pytest.raises(KernelFileError, match=message):
        KernelFile(save(tmp_path, source), interpret=True)


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "my kernel (1).py"
    path.write_bytes(TRITON.replace("\n", "\r\n").encode("utf-8-sig"))
    assert attempt_on(path)(Problem("paged_decode", [5])).verdict == "right"


@pytest.mark.parametrize("kernel", ["paged_decode", "write_kv"])
def test_an_approximate_files_error_is_reported_and_not_judged(tmp_path, kernel):
    assert max(surveyed(save(tmp_path, PLAIN, *APPROXIMATE), kernel, cases=1).errors) > 1e-3
    with pytest.raises(Wrong):
        surveyed(save(tmp_path, PLAIN, *APPROXIMATE[2:]), kernel)


@pytest.mark.parametrize(
    ("source", "edit", "kernel", "reason"),
    [
        (PLAIN, ("lengths.tolist()", "lengths.tolist()[:1]"), "paged_decode", "not all written"),
        (PLAIN, ("slots >= 0", "slots >= -1"), "write_kv", "differs"),
        (
            TRITON,
            ("keys // block_size, live, 0)", "keys // block_size)"),
            "paged_decode",
            "outside",
        ),
    ],
    ids=["leaves rows", "stray write", "stray read"],
)
def test_an_approximate_file_still_fails_for_a_fault(tmp_path, source, edit, kernel, reason):
    path = save(tmp_path, source + "\nAPPROXIMATE = True\n", *edit)
    outcome = attempt_on(path)(Problem(kernel, [40, 5]))
    assert outcome.verdict == "wrong"
    assert reason in outcome.reason


def test_a_file_may_hold_a_score_mod_of_either_kind_and_nothing_else(tmp_path):
    file = KernelFile(save(tmp_path, SCORE_MOD), interpret=True)
    assert file.score_mod_is_triton and not file.functions and not file.approximate
    assert file.score_mod_reference(1.0, 1, 50, 0) == 0
    plain = KernelFile(save(tmp_path, "score_mod = lambda s, h, q, k: -s"), interpret=True)
    assert not plain.score_mod_is_triton
    assert plain.score_mod_reference is plain.score_mod


@pytest.mark.parametrize(("divisor", "verdict"), [("/ 100", "right"), ("/ 50", "wrong")])
def test_our_kernel_with_a_score_mod_is_held_to_its_twin(tmp_path, divisor, verdict):
    file = KernelFile(save(tmp_path, SCORE_MOD, "/ 100", divisor), interpret=True)
    outcome = ScoreModSubject(file, "cpu").attempt(Problem("paged_decode", [40, 5]))
    assert outcome.verdict == verdict, outcome.reason


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("score_mod(score, head,", "score_mod(score,"), "score_mod must be a function of"),
        (("reference(score, head,", "reference(score,"), "score_mod_reference must be a function"),
        (("@triton.jit\n", ""), "beside a score_mod that is a triton.jit"),
        (("import triton", "import triton\nAPPROXIMATE = 'yes'"), "must be True or False"),
    ],
)
def test_a_bad_declaration_is_refused(tmp_path, edit, message):
    with pytest.raises(KernelFileError, match=message):
        KernelFile(save(tmp_path, SCORE_MOD, *edit), interpret=True)
