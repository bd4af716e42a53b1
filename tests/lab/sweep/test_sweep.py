"""The command, from overrides to files."""

import subprocess
import sys
import zipfile

import numpy as np
import pytest

from batchline_lab.measure.metrics import STANDARD_METRICS
from batchline_lab.sweep import resume
from support.sweeps import COMMAND, QUIET, ROOT, SIMULATED, column, stored_points, sweep, table


def test_the_default_grid_end_to_end(tiny_model, tmp_path):
    out = tmp_path / "my results, v2"
    command = [
        *COMMAND,
        f"model.path={tiny_model}",
        "block_size=8",
        "workload.num_requests=6",
        f"output_dir={out}",
    ]
    printed = subprocess.check_output(command, text=True, stdin=subprocess.DEVNULL)
    assert "[4/4] chunk_size=256 max_num_seqs=16" in printed
    assert "backend=" in printed
    assert "wandb sync" in printed
    assert str(out / "results.csv") in printed
    assert len(list(out.glob("wandb/offline-run-*/*.wandb"))) == 4 + 1  # the points, and the sweep
    assert len([*out.glob("*.png"), *out.glob("points/*/*.png")]) == 6

    assert column(out, "block_size") == ["8"] * 4
    assert column(out, "chunk_size") == ["64", "64", "256", "256"]
    assert column(out, "max_num_seqs") == ["4", "16", "4", "16"]
    assert column(out, "status") == ["ok"] * 4
    assert column(out, "timing") == ["measured"] * 4
    assert column(out, "completed") == ["6"] * 4
    assert column(out, "model") == [tiny_model] * 4
    assert len(set(column(out, "total_input_tokens"))) == 1
    assert len(set(column(out, "total_output_tokens"))) == 1
    first = table(out)[0]
    assert [name for name in STANDARD_METRICS if not float(first[name]) > 0] == ["failed"]

    record = stored_points(out)[0]
    assert record["format_version"] == 1
    assert record["config"]["chunk_size"] == 64
    assert record["provenance"]["versions"]["torch"]
    folder = out / "points" / record["point"]
    outputs = [int(request["output_tokens"]) for request in table(folder, "requests.csv")]
    assert np.load(folder / "steps.npz")["sampled_tokens"].sum() == sum(outputs)


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ("block_size=0", "block_size"),
        ("chunk_size=big", "chunk_size"),
        ("blok_size=16", "blok_size"),
        ("+extra=1", "extra"),
        ("policy=fifo", "policy"),
        ("backend=cuda", "backend"),
        ("model=gpt9", "model/gpt9"),
        ("model.path=./nowhere", "model './nowhere'"),
        ("workload=trace", "workload.path"),
        ("workload=trace workload.path=nowhere.csv", "workload.path=nowhere.csv"),
        ("workload.rate=-1", "workload.rate"),
        ("workload.num_requests=9999999999", "workload.num_requests"),
        ("wandb.mode=loud", "wandb.mode"),
        ("capacity.search=true", "slo.ttft_ms"),
        ("model=llama3-70b", "does not fit"),
        ("executor=real weight_dtype=fp8", "weight_dtype"),
        ("executor=real model=smollm2-135m random_weights=true backend=flash", "backend=flash"),
        ("seed=range(0,1000000000)", "10,000 points"),
        ("seed=interval(0,1)", "INTERVAL"),
        ("seed=range(0,5,0)", "range()"),
        ("seed=(", "seed=("),
        ("executor=real model.path=not//an//id", "model 'not//an//id'"),
        ("hardware.path=nowhere.json", "hardware.path"),
    ],
)
def test_bad_input_gets_one_message_that_names_it(tmp_path, capsys, overrides, named):
    given = (*SIMULATED, "max_num_seqs=4,8", *overrides.split())
    last_for_key = {override.partition("=")[0]: override for override in given}
    assert sweep(tmp_path, *last_for_key.values()) != 0
    error = capsys.readouterr().err
    assert error.startswith("error: ")
    assert error.count("error: ") == 1
    assert named in error
    assert "Traceback" not in error


def test_a_repeated_value_is_two_points_each_with_its_own_number(tmp_path, capsys):
    assert sweep(tmp_path, *SIMULATED, "workload.num_requests=2", "block_size=8,8,16") == 0
    assert column(tmp_path, "block_size") == ["8", "8", "16"]
    assert "[2/3] block_size=8:" in capsys.readouterr().out


def test_a_studys_own_grid_counts_towards_the_limit(tmp_path, capsys):
    assert sweep(tmp_path, "study=default", "executor=sim", "seed=range(0,1251)") == 2
    assert "at most 10,000 points; narrow seed" in capsys.readouterr().err
    assert not (tmp_path / "points").exists()


def test_failed_points_are_recorded_and_the_others_kept(tmp_path, capsys, monkeypatch):
    run_point = resume.run_point

    def crash_at_block_size_2(point, begin_run):
        if point.settings.engine.block_size == 2:
            raise ZeroDivisionError("a bug")
        return run_point(point, begin_run)

    monkeypatch.setattr(resume, "run_point", crash_at_block_size_2)
    assert sweep(tmp_path, *SIMULATED, "block_size=0,2,16") == 1
    assert column(tmp_path, "status") == ["failed", "failed", "ok"]
    refused, crashed, ran = stored_points(tmp_path)
    assert refused["error"].startswith("block_size must be")
    assert "traceback" not in refused
    assert crashed["error"] == "ZeroDivisionError (details on the terminal alone)"
    assert "crash_at_block_size_2" in crashed["traceback"]
    assert ran["error"] is None
    assert "error: ZeroDivisionError: a bug (at block_size=2)" in capsys.readouterr().err

    monkeypatch.undo()
    assert sweep(tmp_path, *SIMULATED, "block_size=2,16") == 0  # a failed point is tried again


def test_the_same_point_twice_in_one_process_starts_cold(tiny_model, tmp_path):
    overrides = (
        "study=single",
        f"model.path={tiny_model}",
        "prefix_caching=true",
        "workload.shared_prefix=32",
        "repeats=2",
        "case=a,b",
    )
    assert sweep(tmp_path, *overrides, *QUIET) == 0
    first, second = stored_points(tmp_path)
    repeats = first["repeats"] + second["repeats"]
    assert len(repeats) == 4
    assert len({(repeat["prefix_hit_tokens"], repeat["steps"]) for repeat in repeats}) == 1
    assert repeats[0]["prefix_hit_tokens"] > 0
    assert first["metrics"]["output_throughput_std"] > 0


def test_the_best_setting_is_the_fastest_within_the_limits(tmp_path):
    overrides = (
        "workload=fixed",
        "workload.input_len=4000",
        "workload.num_requests=32",
        "chunk_size=128,512,8192",
        "slo.itl_ms=40,null",
    )
    assert sweep(tmp_path, *SIMULATED, *overrides) == 0
    winners = [row for row in table(tmp_path) if row["best"] == "True"]
    assert [(row["slo.itl_ms"], row["chunk_size"]) for row in winners] == [
        ("40", "512"),
        ("", "8192"),
    ]


def test_mooncakes_hashes_give_prefix_hits(public_data, tmp_path):
    overrides = (
        "workload=trace",
        f"workload.path={public_data}/traces/mooncake_conversation_trace.jsonl",
        "workload.num_requests=40",
        "prefix_caching=false,true",
        "chunk_size=2048",
    )
    assert sweep(tmp_path, *SIMULATED, *overrides) == 0
    cold, cached = table(tmp_path)
    assert int(cold["prefix_hit_tokens"]) == 0
    assert int(cached["prefix_hit_tokens"]) >= 39 * 512
    assert float(cached["mean_ttft_ms"]) < float(cold["mean_ttft_ms"])


def test_the_wheel_sweeps_outside_the_checkout(tmp_path):
    from hatchling.builders.wheel import WheelBuilder

    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    script = """
import sys
sys.path.insert(0, "site")
from batchline_lab import cli
print(cli.config_dir())
sys.exit(cli.main())
"""
    command = [sys.executable, "-c", script, *SIMULATED]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert printed.startswith(str(tmp_path / "site"))
    assert len(list(tmp_path.glob("outputs/*/results.csv"))) == 1


def test_progress_names_a_point_as_it_was_typed(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    policy = "docs/examples/shortest_prompt_first.py:ShortestPromptFirst"
    grid = (f"policy=static,{policy}", "chunk_size=null,64", "hardware=a100,h100")
    assert sweep(tmp_path, *SIMULATED, *grid) == 0
    printed = capsys.readouterr().out
    assert f"[5/8] policy={policy} chunk_size=null hardware=a100:" in printed
    assert "\\" not in printed
