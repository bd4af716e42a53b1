"""Our calls of the GPU peers, against stand-ins that compute with the reference."""

import sys
from importlib import import_module

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from baselines import pytorch, vllm_triton
from baselines.interface import Baseline, Unavailable
from baselines.registry import PAGED_CPU_PEERS, WITH_CANDIDATES, fastest, prepare_baseline
from batchline_kernels.verification.cases import make_case
from batchline_kernels.verification.tolerance import assert_matches
from support.kernel_checks import every_kernel
from support.peer_attention import packed_attention

MODULES = {
    "flash_attn": "flash_attn",
    "flash_attn_3": "flash_attn_interface",
    "flashinfer": "flashinfer",
    "vllm_triton": vllm_triton.MODULE,
    "torch_varlen": "torch.nn.attention.varlen",
}
# (kv_lens, q_lens). They end before, on and after the edges of the peers' pages.
UNEQUAL = ([300, 256, 17, 1], [5, 33, 17, 1])
EQUAL = ([130, 130], [7, 7])

every_peer = pytest.mark.parametrize("name", WITH_CANDIDATES)


@pytest.fixture
def stand_ins(monkeypatch):
    for module in MODULES.values():
        stand_in = import_module(f"support.peers.{module.rpartition('.')[2]}")
        monkeypatch.setitem(sys.modules, module, stand_in)
    monkeypatch.setattr("baselines.flash.WORKSPACE_BYTES", 16)


@every_peer
@every_kernel
@pytest.mark.parametrize("lengths", [UNEQUAL, EQUAL], ids=["unequal", "equal"])
def test_every_setting_of_a_peer_computes_the_case(stand_ins, name, kernel, lengths):
    case = make_case(kernel, *lengths)
    baselines = [candidate() for candidate in WITH_CANDIDATES[name](case)]
    assert len({baseline.setting for baseline in baselines}) == len(baselines) > 0
    for baseline in baselines:
        assert_matches(case, baseline.output())


@pytest.mark.parametrize(
    "options",
    [{"window": 20}, {"kv_dtype": torch.int8}, {"kv_dtype": torch.float8_e4m3fn}],
    ids=["window", "int8", "fp8"],
)
def test_vllm_is_handed_windows_and_quantised_caches(stand_ins, options):
    case = make_case("chunked_prefill", *UNEQUAL, **options)
    assert_matches(case, prepare_baseline("vllm_triton", case).output())


@every_peer
def test_a_peer_refuses_an_option_that_it_would_drop(stand_ins, name):
    with pytest.raises(Unavailable, match="not run with softcap"):
        prepare_baseline(name, make_case("paged_decode", [9], softcap=30.0))


@every_peer
def test_a_peer_that_is_not_installed_is_unavailable(monkeypatch, name):
    monkeypatch.setitem(sys.modules, MODULES[name], None)
    with pytest.raises(Unavailable, match=MODULES[name]):
        prepare_baseline(name, make_case("paged_decode", [9]))


class ReadingStopwatch:
    def median(self, call, rounds):
        return call()


def taking(seconds):
    return lambda: Baseline(run=lambda: seconds, setting=f"{seconds} s")


def refusing():
    raise RuntimeError("no kernel for this GPU")


def test_a_peer_is_timed_with_the_fastest_of_its_settings_that_run():
    candidates = [taking(3), refusing, taking(1), taking(2)]
    assert fastest(candidates, ReadingStopwatch()).setting == "1 s"
    with pytest.raises(Unavailable, match="no kernel for this GPU"):
        fastest([refusing], ReadingStopwatch())


@pytest.fixture
def flash_calls():
    """Give PyTorch's GPU operator a CPU kernel, so that its real `varlen_attn` runs."""
    calls = []

    def forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, **options):
        calls.append(options)
        assert (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
        out = packed_attention(q, k, v, cu_q, cu_k, causal)
        return out, *(torch.empty(0) for _ in range(4))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        yield calls


@every_kernel
def test_the_installed_varlen_attention_takes_any_lengths_in_one_call(flash_calls, kernel):
    case = make_case(kernel, *UNEQUAL)
    baselines = [candidate() for candidate in pytorch.varlen_candidates(case)]
    for baseline in baselines:
        assert_matches(case, baseline.output())
    assert len(flash_calls) == len(baselines) > 0
    right = -1 if kernel == "paged_decode" else 0  # with a mask, a decode takes the slow route
    assert {call["window_size_right"] for call in flash_calls} == {right}


@pytest.mark.parametrize("name", ["sdpa_flash", "sdpa_cudnn", "flex_attention"])
def test_a_peer_with_a_call_for_each_length_is_left_out(name):
    with pytest.raises(Unavailable, match="no fair baseline"):
        prepare_baseline(name, make_case("paged_decode", [9, 9, 40]))


def test_the_cudnn_baseline_builds_no_mask_while_it_is_timed(monkeypatch):
    # The CPU's fused kernel takes cuDNN's place.
    monkeypatch.setattr(pytorch, "sdpa_kernel", lambda _: sdpa_kernel(SDPBackend.FLASH_ATTENTION))
    case = make_case("chunked_prefill", *EQUAL)
    baseline = prepare_baseline("sdpa_cudnn", case)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        baseline.run()
    called = {event.name for event in profile.events() if event.cpu_parent is None}
    assert called == {"aten::transpose", "aten::scaled_dot_product_attention"}
    assert "aten::where" not in {event.name for event in profile.events()}  # a boolean mask's cost
    assert_matches(case, baseline.output())


@pytest.mark.parametrize("name", PAGED_CPU_PEERS)
def test_a_cpu_peer_is_not_timed_allocating_room_for_the_keys(name):
    case = make_case("paged_decode", [1024, 1024])
    baseline = prepare_baseline(name, case)
    with torch.profiler.profile(profile_memory=True) as profile:
        baseline.run()
    allocated = [event.cpu_memory_usage for event in profile.events()]
    one_sequence = 1024 * case.k[0, 0].nbytes
    assert 0 < max(allocated) < one_sequence
