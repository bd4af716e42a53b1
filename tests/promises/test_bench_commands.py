"""Every released command of bench/, paper/ and make.

Each is run with its released flags, here or in the tests of its own subject. A missed target is
accepted where it is a speed, which belongs to the machine.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from importlib import import_module
from unittest.mock import create_autospec, patch

import pytest

from cpu_engines.turns import Turn
from harness.findings import Finding
from support.commands import run_main
from support.servers import serving
from support.sweeps import ROOT, table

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


def printed_figures(capsys):
    """Return the value of each finding that a command printed, by its name."""
    lines = capsys.readouterr().out.splitlines()
    return {line[:76].strip(): float(line[76:].split()[0]) for line in lines}


def test_engine_peers_hands_each_engine_its_flags(
    tiny_model, small_workload, tmp_path, monkeypatch
):
    setups = []

    def take_turns_here(engines, requests, repeats):
        ((name, setup),) = engines.items()
        setups.append((setup.mode, setup.slots, setup.step_tokens))
        module = import_module(f"cpu_engines.{setup.module}")
        with ExitStack() as cleanup:
            generate = module.load(setup) if name == "batchline" else module.load(cleanup, setup)
            return {name: [Turn(len(setups), 1, *generate(requests))]}

    command = import_module("engine_peers")
    monkeypatch.setattr(command, "take_turns", take_turns_here)
    flags = ["--model", tiny_model, "--workload", small_workload, "--slots", 2, "--repeats", 1]
    flags += ["--peer-page-size", 32, "--peer-batch-tokens", 64, "--csv", tmp_path / "results.csv"]
    assert run_main(command, *flags) == 1
    assert setups == [("float32", 2, 256), ("continuous", 2, 64), ("static", 2, 64)]
    found = {row["name"]: float(row["value"]) for row in table(tmp_path)}
    assert found["batchline: median output tokens/s"] == 8
    for peer, seconds in (("transformers_continuous", 2), ("transformers_static", 3)):
        assert found[f"{peer}: requests with Batchline's tokens"] == 2
        assert found[f"{peer}: Batchline's speed over it"] == seconds


def test_server_overhead_counts_every_token_both_ways(
    tiny_model, small_workload, monkeypatch, capsys
):
    command = import_module("server_overhead")
    monkeypatch.setattr(command, "tokens_per_s", lambda serve: serve())  # as if in one second
    flags = ["--model", tiny_model, "--workload", small_workload, "--slots", 2, "--repeats", 1]
    with serving(tiny_model, num_blocks=8) as server:
        monkeypatch.setattr(command, "start_server", lambda *_: f"127.0.0.1:{server.port}")
        assert run_main(command, *flags) == 0
    found = printed_figures(capsys)
    assert found["engine: median output tokens/s"] == found["HTTP: median output tokens/s"] == 8


def test_kv_quantisation_finds_a_small_change(tiny_model, capsys):
    command = import_module("kv_quantisation")
    run_main(command, "--model", tiny_model)
    found = printed_figures(capsys)
    for kv_dtype in ("int8", "fp8"):
        perplexity = found[f"{kv_dtype}: perplexity"]
        assert perplexity == pytest.approx(found["unquantised: perplexity"], rel=0.05)
        assert found[f"{kv_dtype}: largest change"] > 0


def test_compile_report_saves_its_rows_and_fails_only_under_check(tmp_path, monkeypatch):
    with patch.dict(os.environ):  # it turns the interpreter off for the processes that follow
        command = import_module("compile_report")

    def compile_one(arch, subset):
        build = command.Build(arch, "add_and_norm", 128, "bf16" if subset else "fp32", "-")
        evidence = command.Evidence._make(0 for _ in command.Evidence._fields)
        return [command.Compiled(build, evidence._replace(spill_bytes=8), loops=[])]

    monkeypatch.setattr(command, "compile_everything", compile_one)
    flags = ["--subset", "--arch", "gfx942", "--csv", tmp_path / "results.csv"]
    assert run_main(command, *flags) == 0
    assert run_main(command, *flags, "--check") == 1
    (row,) = table(tmp_path)
    assert (row["arch"], row["variant"], row["spill_bytes"]) == ("gfx942", "bf16", "8")


def test_validate_simulator_saves_only_the_part_that_it_is_asked_for(tmp_path, monkeypatch):
    def rtx4090(data, out):
        yield Finding(f"from {data.name}", 2, most=1)

    command = import_module("validate_simulator")
    monkeypatch.setattr(command, "rtx4090", rtx4090)
    (tmp_path / "data/gpu").mkdir(parents=True)
    flags = ["--data", tmp_path / "data", "--out", tmp_path / "out", "--only", "rtx4090"]
    assert run_main(command, *flags) == 1
    assert os.listdir(tmp_path / "out") == ["simulator_rtx4090.csv"]
    assert table(tmp_path / "out", "simulator_rtx4090.csv")[0]["name"] == "from data"


def test_calibrate_times_the_model_that_it_is_given(tmp_path, monkeypatch, capsys):
    command = import_module("calibrate")
    calibration = create_autospec(import_module("calibration.local_profile").Calibration)
    monkeypatch.setattr("calibration.local_profile.Calibration", calibration)
    profile = tmp_path / "new/here.json"
    run_main(command, "--local", profile, "--model", "mine", "--random-weights", "--rounds", 3)
    calibration.assert_called_once_with(model="mine", random_weights=True)
    assert calibration.return_value.time_round.call_count == 3
    calibration.return_value.fit.return_value.save.assert_called_once_with(profile)
    with pytest.raises(SystemExit):
        run_main(command, "--data", tmp_path)
    assert "has no gpu/ops folder" in capsys.readouterr().err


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
@pytest.mark.parametrize(
    ("kernel", "problem", "stored_name"),
    [
        ("write_kv", "64", "bench/bench_cache_write.py::test_cache_write[64-None-batchline]"),
        ("noise_race", "1", "bench/micro/bench_noise_race.py::test_noise_race[1-batchline]"),
    ],
)
def test_a_run_is_compared_with_one_stored_under_older_names(
    tmp_path, kernel, problem, stored_name
):
    selected = (
        f"{problem}-batchline and ({'cache_write' if kernel == 'write_kv' else 'gumbel_max'})"
    )
    command = ["-m", "pytest", ROOT / "bench", "-k", selected]
    stored = tmp_path / "stored.json"
    python(*command, "--benchmark-json", stored, cwd=tmp_path)
    report = json.loads(stored.read_bytes())
    (row,) = report["benchmarks"]
    row["fullname"] = stored_name
    row["extra_info"]["kernel"] = kernel
    row["stats"]["min"] = 1e-12
    stored.write_text(json.dumps(report))
    flags = [f"--benchmark-compare={stored}", "--benchmark-compare-fail=min:99%"]
    with pytest.raises(AssertionError, match="Performance has regressed"):
        python(*command, *flags, cwd=tmp_path)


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
