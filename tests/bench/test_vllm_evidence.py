"""vLLM's figures beside ours. The slow tests need the real vLLM."""

import csv
import os
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from gpu_suite import SOURCES
from helpers.findings import Finding, report
from helpers.vllm_kernel import MODULE, where_installed
from support.kernel_checks import DEVICE
from support.sweeps import ROOT

needs_vllm = pytest.mark.skipif(find_spec("vllm") is None, reason="vLLM is not installed")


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
from helpers.vllm_kernel import vllm_candidates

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
