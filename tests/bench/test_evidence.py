"""The counts that need no GPU, and vLLM's beside ours. Some slow tests need the real vLLM."""

import csv
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

import batchline_kernels
from baselines.vllm_triton import MODULE, where_installed
from batchline_kernels.verification.cases import make_case
from batchline_kernels.verification.tracer import balance, trace_launches
from evidence.meta_device import Counts, counting
from evidence.traffic import trace_through_first_head
from gpu_suite import SOURCES
from harness.findings import Finding, report
from micro.problems import Sharers
from support.kernel_checks import DEVICE, in_the_interpreter
from support.sweeps import ROOT

needs_vllm = pytest.mark.skipif(find_spec("vllm") is None, reason="vLLM is not installed")


@in_the_interpreter
@pytest.mark.parametrize(
    "key",
    [
        "decode_63_and_1",
        pytest.param("decode_143_and_1", marks=pytest.mark.slow),
        pytest.param("decode_heavy_tailed", marks=pytest.mark.slow),
    ],
)
def test_the_planner_balances_a_skewed_batch_as_the_readme_says(key):
    """The README quotes the worst of the batches, which is the first."""
    from traffic_audit import KV_HEADS, audit, audited_case, decode_batches

    (batch,) = [batch for batch in decode_batches(quick=False) if batch.key == key]
    found = balance(audit(audited_case("paged_decode", batch.kv_lens, kv_heads=KV_HEADS)))
    (quoted,) = re.findall(r"(\d+)% or better balance", (ROOT / "README.md").read_text())
    assert int(quoted) <= 100 * found
    assert (100 * found < int(quoted) + 1) == (key == "decode_63_and_1")


@in_the_interpreter
@pytest.mark.parametrize("kernel", ["paged_decode", "chunked_prefill"])
def test_the_first_heads_trace_equals_the_whole_trace(kernel):
    case = make_case(kernel, [700, 30], [3, 9], heads=6, kv_heads=3, dtype=torch.float16)
    with trace_launches(checks=False) as whole:
        case.run(batchline_kernels)
    assert len(whole.launches) == 3
    assert trace_through_first_head(case).launches == whole.launches


@in_the_interpreter
def test_the_engine_reads_a_shared_prefix_once():
    import cascade_traffic

    ratio, logprobs, _ = cascade_traffic.findings(Sharers(seqs=9, shared=512, own=16), kv_heads=1)
    keys_alone = 9 * (512 + 16) / (512 + 9 * 16)
    assert 0.8 * keys_alone < ratio.value < keys_alone
    assert not logprobs.missed()


def test_the_host_counter_sees_unpinned_copies_and_waits_and_leaves_out_views():
    with counting() as counts:
        on_device = torch.arange(4).to("meta")
        pinned = torch.empty(4, pin_memory=True).to("meta", non_blocking=True)
        total = (on_device[:2] + pinned.view(2, 2)).sum()
        total.item()
        on_device.cpu()
    assert counts == Counts(launches=2, uploads=2, unpinned_uploads=1, syncs=2)


def python(*arguments):
    """In a process of its own, since importing vLLM changes the environment."""
    path = os.pathsep.join([*SOURCES, *sys.path])
    subprocess.run([sys.executable, *arguments], env=os.environ | {"PYTHONPATH": path}, check=True)


def one_figure_and_a_fault():
    yield Finding("balance", 0.2)
    raise TypeError("unified_attention() has changed")


def test_without_vllm_its_figures_are_left_out(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, MODULE, None)
    assert list(where_installed(one_figure_and_a_fault())) == []
    assert "left out: Unavailable" in capsys.readouterr().out


def test_a_fault_of_vllms_is_told_and_fails_no_report(monkeypatch, capsys):
    for module in ("vllm", MODULE):
        monkeypatch.setitem(sys.modules, module, SimpleNamespace(__version__="9.9"))
    assert report(where_installed(one_figure_and_a_fault())) == 0
    heading, figure, fault = capsys.readouterr().out.splitlines()
    assert "vLLM 9.9" in heading
    assert figure.split() == ["balance", "0.2"]
    assert "TypeError: unified_attention() has changed" in fault


@pytest.mark.slow
@needs_vllm
def test_the_real_kernel_computes_the_case_in_every_setting():
    script = f"""
import torch
from batchline_kernels.verification.cases import KERNELS, make_case
from batchline_kernels.verification.tolerance import assert_matches
from baselines.vllm_triton import vllm_candidates

for kernel in KERNELS:
    case = make_case(kernel, [300, 256, 1], [5, 33, 1], dtype=torch.float16, device={DEVICE!r})
    for candidate in vllm_candidates(case):
        assert_matches(case, candidate().output())
"""
    python("-c", script)


@pytest.mark.slow
@needs_vllm
def test_one_head_repeated_gives_the_trace_of_all():
    script = """
from traffic_audit import audited_case, trace_vllm

for shape in (("paged_decode", [70, 9]), ("chunked_prefill", [70, 9], [12, 9])):
    whole = trace_vllm(audited_case(*shape, kv_heads=2), copies=1)
    repeated = trace_vllm(audited_case(*shape, kv_heads=1), copies=2)
    assert whole.launches == repeated.launches != []
"""
    python("-c", script)


@pytest.mark.slow
@needs_vllm
def test_the_compile_report_counts_its_loop_in_our_units(tmp_path):
    flags = ["--check", "--subset", "--arch", "sm_90", "--loops-csv", tmp_path / "loops.csv"]
    python(ROOT / "bench/compile_report.py", *flags)
    rows = csv.DictReader((tmp_path / "loops.csv").read_text().splitlines())
    costs = {row["kernel"]: float(row["cost"]) for row in rows if row["variant"] == "bf16"}
    # The same loop serves both. A prefill's unit has 8 times the rows, over twice the warps.
    assert costs["vllm_prefill"] == 4 * costs["vllm_decode"] > 0
