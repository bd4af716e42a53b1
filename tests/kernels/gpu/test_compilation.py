"""Compiler evidence and the traffic audit. None of it needs a GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import triton

from batchline_kernels.gpu.tuning_table import (
    TUNING_VARIABLE,
    TileKey,
    TuningTable,
    save_tuning_table,
)
from batchline_kernels.options import KERNELS, Tile

ROOT = Path(__file__).parents[3]
# What other versions of Triton miss, as docs/contributing.md lists. Any other miss fails.
KNOWN_MISSES = {
    ("3.6.0", "sm_90"): [
        "chunked_prefill bf16: its loop costs 298 instructions, over 280",
        "chunked_prefill bf16+tree: its loop costs 306 instructions, over 280",
        "paged_decode bf16: its loop costs 300 instructions, over 280",
        "paged_decode fp16+fp8: its loop costs 606 instructions, over 600",
    ],
    ("3.9.0", "sm_90"): [
        "ragged_prefill bf16: spills",
        "chunked_prefill bf16: its loop costs 292.5 instructions, over 280",
        "chunked_prefill bf16+tree: its loop costs 292.5 instructions, over 280",
        "plan_splits bf16: spills",
        "latent_decode bf16+128heads: spills in its loop",
        "hopper_prefill bf16: spills in a loop",
    ],
}
# Without the report's disassembly, and at the head size that compiles fastest.
ONLY_COMPILE = """
import sys
sys.path.append("bench")
from compile_report import *
from batchline_kernels.gpu.attention.trees import plan_trees

with compiling_for(sys.argv[1]) as binaries:
    for kernel in ATTENTION_KERNELS:
        launch_once(kernel, dict(heads=HEADS, kv_heads=KV_HEADS, dim=64, dtype=torch.bfloat16))
    launch_once(LATENT, dict(heads=16, dim=80, value_dim=64, dtype=torch.bfloat16))
    launch_cascade_once(dim=64)
    plan_trees(*torch.empty(2, 4, dtype=torch.int32, device="meta"))
    for make_case in FUSED_CASES.values():
        make_case(triton_kernels(), FusedShape(3, torch.bfloat16), "meta").run()
for binary in binaries:
    assert binary.metadata.enable_fp_fusion, f"{binary.name} does not ask for FMA fusion"
    print(binary.name.removesuffix("_kernel"))
"""
REPORT_ON_RAGGED_PREFILL = """
import itertools, sys
import compile_report

everything = compile_report.compile_everything
compile_report.compile_everything = lambda *arguments: itertools.islice(everything(*arguments), 1)
sys.exit(compile_report.main())
"""


def run_script(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def every_kernel_in_the_source():
    files = (ROOT / "kernels/batchline_kernels/gpu").rglob("*.py")
    source = "".join(path.read_text() for path in files)
    names = set(re.findall(r"^def (\w+)_kernel\(", source, re.MULTILINE))
    assert names > {*KERNELS, "plan_splits", "merge_splits", "write_kv"}
    return names


@pytest.mark.parametrize("arch", ["sm_80", "gfx942"])
def test_every_kernel_compiles_with_fma_fusion_where_it_is_off_by_default(arch, monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")  # as from Triton 3.10
    monkeypatch.setenv("DISABLE_PTXAS_OPT", "1")  # nothing here reads the machine code
    assert set(run_script("-c", ONLY_COMPILE, arch).split()) == every_kernel_in_the_source()


@pytest.mark.parametrize(
    "arch",
    [
        "sm_90",
        *(
            pytest.param(arch, marks=pytest.mark.slow)
            for arch in ("sm_80", "sm_89", "sm_100", "gfx942")
        ),
    ],
)
def test_every_kernel_compiles_and_meets_its_targets(arch):
    known = KNOWN_MISSES.get((triton.__version__, arch), [])
    check = [] if known else ["--check"]
    report = run_script("bench/compile_report.py", *check, "--subset", "--arch", arch)
    misses = re.findall(r"^\w+ +(\w+) +\d+ (\S+) .*? MISS: (.*)", report, re.MULTILINE)
    assert [f"{kernel} {variant}: {miss}" for kernel, variant, miss in misses] == known
    assert f" {len(known)} targets missed" in report
    for kernel in every_kernel_in_the_source():
        assert f" {kernel} " in report
    if arch in ("sm_80", "sm_90", "sm_100"):
        assert report.count("    loop of ") >= 5
    assert report.count("100% of exponentials under a wgmma") == (2 if arch == "sm_90" else 0)
    if known:
        pytest.xfail(f"triton {triton.__version__} misses: {'; '.join(known)}")


def test_the_report_notices_a_bad_tile(tmp_path, monkeypatch):
    tiles = {TileKey("ragged_prefill", "sm_90", 128): Tile(rows=16, keys=32, warps=4, stages=1)}
    save_tuning_table(tmp_path / "bad.json", TuningTable("a GPU", tiles))
    monkeypatch.setenv(TUNING_VARIABLE, str(tmp_path / "bad.json"))
    with pytest.raises(AssertionError) as failure:
        run_script("-c", REPORT_ON_RAGGED_PREFILL, "--check", "--subset", "--arch", "sm_90")
    for miss in ("does not use HGMMA", "does not load K and V", "not pipelined", "over 280"):
        assert miss in str(failure.value)


@pytest.mark.parametrize(
    "check",
    [
        "awkward_shapes_compile",
        "batch_size_and_lengths_do_not_recompile",
        "unused_features_leave_no_code",
        "warm_up_reaches_every_form",
        "warm_up_reaches_every_form_of_deepseek_and_gemma",
        "warm_up_reaches_every_form_of_a_cascade",
        "only_the_gluon_kernel_overlaps_and_only_with_its_wait_in_place",
        "a_gpu_without_fp8_points_to_int8",
    ],
)
def test_compiled_code(check, monkeypatch):
    monkeypatch.setenv("DISABLE_PTXAS_OPT", "1")  # nothing here reads the machine code
    run_script("tests/support/offline_checks.py", check)


def test_host_counts_meet_their_targets():
    assert "launches a layer" in run_script("bench/host_overhead.py", "--counts-only")


def test_traffic_targets():
    assert "distinct compilations" in run_script("bench/traffic_audit.py", "--quick")
