"""Every released command of bench/, paper/ and make.

The quick tests hand each command its flags. The slow ones run it to its end, and accept a missed
target: a speed belongs to the machine.
"""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from support.sweeps import ROOT, table

FLAGS = {
    "bench/calibrate.py": "--data --local --model --random-weights --rounds",
    "bench/compile_report.py": "--check --subset --arch --csv",
    "bench/engine_peers.py": (
        "--workload --model --slots --repeats --peer-page-size --peer-batch-tokens --csv"
    ),
    "bench/gpu_suite.py": "--out --rehearse --stages",
    "bench/kernel_errors.py": "--csv",
    "bench/kv_quantisation.py": "--model",
    "bench/server_overhead.py": "--workload --model --slots --repeats",
    "bench/traffic_audit.py": "--quick --csv",
    "bench/validate_simulator.py": "--data --out --only",
    "paper/reproduce.py": "--only --work",
}
MAKE_TARGETS = ("setup", "sweep", "test", "lint", "fuzz", "bench", "figures", "paper", "reproduce")


def python(*arguments, cwd=ROOT, **variables):
    """What the command printed. Its exit status may be 1 only for a missed target."""
    ours = ("TRITON_INTERPRET", "PYTEST_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=environment | variables,
        capture_output=True,
        text=True,
    )
    assert result.returncode == ("MISSED" in result.stdout), result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_has_its_flags(command):
    offered = re.findall(r"--[a-z-]+", python(command, "--help"))
    assert set(FLAGS[command].split()) <= set(offered)


@pytest.mark.parametrize("target", MAKE_TARGETS)
def test_a_make_target_names_files_that_exist(target):
    command = ["make", "--dry-run", "--always-make", target]
    recipe = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    assert [name for name in re.findall(r"\S+\.py\b", recipe) if not (ROOT / name).exists()] == []


def test_scheduler_speed():
    assert "100,000 waiting" in python("bench/scheduler_speed.py")


@pytest.fixture
def small_workload(tmp_path):
    path = tmp_path / "workload.json"
    path.write_text(
        json.dumps([{"prompt_ids": [7] * size, "max_new_tokens": 4} for size in (3, 9)])
    )
    return path


@pytest.mark.slow
def test_engine_peers(tiny_model, small_workload, tmp_path):
    flags = ["--model", tiny_model, "--workload", small_workload, "--repeats", "1"]
    python("bench/engine_peers.py", *flags, "--csv", tmp_path / "results.csv")
    same = [row["value"] for row in table(tmp_path) if "Batchline's tokens" in row["name"]]
    assert same == ["2.0", "2.0"]


@pytest.mark.slow
def test_server_overhead(tiny_model, small_workload):
    flags = ["--model", tiny_model, "--workload", small_workload, "--repeats", "1"]
    assert "HTTP over engine" in python("bench/server_overhead.py", *flags)


@pytest.mark.slow
def test_kv_quantisation(tiny_model):
    assert "fp8: perplexity" in python("bench/kv_quantisation.py", "--model", tiny_model)


@pytest.mark.slow
def test_compile_report():
    printed = python("bench/compile_report.py", "--check", "--subset", "--arch", "sm_90")
    assert ", 0 targets missed" in printed


@pytest.mark.slow
def test_traffic_audit():
    assert "MISSED" not in python("bench/traffic_audit.py", "--quick")


@pytest.mark.slow
def test_kernel_errors(tmp_path):
    python("bench/kernel_errors.py", "--csv", tmp_path / "results.csv")
    assert all(0 < float(row["value"]) < 0.1 for row in table(tmp_path))


@pytest.mark.slow
def test_gpu_suite(tmp_path):
    python("bench/gpu_suite.py", "--rehearse", "--out", tmp_path)
    stages = json.loads((tmp_path / "summary.json").read_bytes())["stages"]
    assert {"tests", "ceilings", "microbenchmarks", "tiles", "engine"} <= set(stages)
    assert (tmp_path / "tuning_table.json").is_file()


@pytest.mark.slow
def test_microbenchmarks(tmp_path):
    report = tmp_path / "microbenchmarks.json"
    flags = ["-k", "cache_write", "--benchmark-json", report, "--wandb"]
    python("-m", "pytest", ROOT / "bench", *flags, cwd=tmp_path)
    assert json.loads(report.read_bytes())["batchline"]["format_version"] >= 1
    assert list(tmp_path.glob("outputs/wandb/offline-run-*"))


@pytest.mark.slow
def test_calibrate_here(tiny_model, tmp_path):
    profile = tmp_path / "here.json"
    python("bench/calibrate.py", "--local", profile, "--model", tiny_model, "--rounds", "1")
    overrides = ["study=single", "executor=sim", "wandb.mode=disabled", f"output_dir={tmp_path}"]
    python("experiments/sweep.py", *overrides, f"hardware.path={profile}")
    assert table(tmp_path)[0]["device"] == json.loads(profile.read_bytes())["name"]


@pytest.mark.slow
def test_calibrate_from_public_data(public_data, tmp_path):
    lab = shutil.copytree(ROOT / "experiments", tmp_path / "lab")  # it rewrites the profiles
    profile = lab / "batchline_lab/simulation/profiles/h100.json"
    profile.unlink()
    python("bench/calibrate.py", "--data", public_data, PYTHONPATH=str(lab))
    assert json.loads(profile.read_bytes())["operators"]["gemm"]["per_flop"] > 0


@pytest.mark.slow
def test_validate_simulator(public_data, tmp_path):
    flags = ["--only", "rtx4090", "--out", tmp_path]
    printed = python("bench/validate_simulator.py", *flags, BATCHLINE_DATA=str(public_data))
    assert "mean TPOT error" in printed
    assert (tmp_path / "simulator_rtx4090.png").is_file()
