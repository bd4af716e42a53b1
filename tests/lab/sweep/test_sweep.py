import json
import subprocess
import sys
import time
import zipfile

import numpy as np
import pytest
from filelock import FileLock

from batchline_lab.measure.metrics import STANDARD_METRICS
from batchline_lab.results import tracking
from batchline_lab.results.store import write_rows
from batchline_lab.sweep.point import Point
from support.sweeps import QUIET, ROOT, SIMULATED, sweep, table

COMMAND = (sys.executable, str(ROOT / "experiments/sweep.py"))


def test_the_default_grid_end_to_end(tiny_model, tmp_path):
    out = tmp_path / "my results, v2"
    command = [
        *COMMAND,
        f"model.path={tiny_model}",
        "block_size=8",
        "workload.num_requests=6",
        f"output_dir={out}",
    ]
    printed = subprocess.run(
        command, capture_output=True, text=True, check=True, stdin=subprocess.DEVNULL
    ).stdout
    rows = table(out)
    assert [(r["block_size"], r["chunk_size"], r["max_num_seqs"]) for r in rows] == [
        ("8", c, m) for c in ("64", "256") for m in ("4", "16")
    ]
    assert {(r["status"], r["timing"], r["completed"], r["model"]) for r in rows} == {
        ("ok", "measured", "6", tiny_model)
    }
    assert len({(r["total_input_tokens"], r["total_output_tokens"]) for r in rows}) == 1
    assert all(float(rows[0][name]) >= 0 for name in STANDARD_METRICS)
    assert (
        "[4/4]" in printed
        and "backend=" in printed
        and "wandb sync" in printed
        and str(out / "results.csv") in printed
    )
    assert (
        len(list(out.glob("wandb/offline-run-*/*.wandb"))) == 4
        and len(list(out.rglob("*.png"))) == 6
    )

    folder = out / "points" / rows[0]["point"]
    record = json.loads((folder / "point.json").read_text())
    assert (record["format_version"], record["config"]["chunk_size"]) == (1, 64) and record[
        "provenance"
    ]["versions"]["torch"]
    assert np.load(folder / "steps.npz")["sampled_tokens"].sum() == sum(
        int(r["output_tokens"]) for r in table(folder, "requests.csv")
    )


def test_interpreted_rows_are_marked_and_never_recommended(tiny_model, tmp_path):
    import torch

    tiny = (
        "workload=fixed",
        "workload.num_requests=1",
        "workload.input_len=4",
        "workload.output_len=2",
    )
    assert (
        sweep(tmp_path, "study=single", f"model.path={tiny_model}", "backend=triton", *tiny, *QUIET)
        == 0
    )
    expected = (
        ("measured", "True")
        if torch.cuda.is_available()
        else ("not a timing (interpreter)", "False")
    )
    assert [(row["timing"], row["best"]) for row in table(tmp_path)] == [expected]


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
        ("executor=real tensor_parallel=2", "tensor_parallel"),
        ("executor=real model=smollm2-135m random_weights=true backend=flash", "backend=flash"),
        ("seed=range(0,1000000000)", "10,000 points"),
        ("seed=(", "seed=("),
        ("executor=real model.path=not//an//id", "model 'not//an//id'"),
        ("hardware.path=nowhere.json", "hardware.path"),
    ],
)
def test_bad_input_gets_one_message_that_names_it(tmp_path, capsys, overrides, named):
    merged = dict(
        item.split("=", 1) for item in (*SIMULATED, "max_num_seqs=4,8", *overrides.split())
    )
    assert sweep(tmp_path, *(f"{key}={value}" for key, value in merged.items())) != 0
    error = capsys.readouterr().err
    assert (
        error.startswith("error: ")
        and error.count("error: ") == 1
        and named in error
        and "Traceback" not in error
    )


def test_failed_points_are_recorded_and_the_others_kept(tmp_path, monkeypatch):
    run = Point.run
    monkeypatch.setattr(
        Point,
        "run",
        lambda self, *a: 1 / 0 if self.settings.engine.block_size == 2 else run(self, *a),
    )
    assert sweep(tmp_path, *SIMULATED, "block_size=0,2,16") == 1
    assert [(row["status"], row["error"][:17]) for row in table(tmp_path)] == [
        ("failed", "block_size must b"),
        ("failed", "ZeroDivisionError"),
        ("ok", ""),
    ]
    monkeypatch.undo()
    assert sweep(tmp_path, *SIMULATED, "block_size=2,16") == 0  # a failed point is tried again


def test_the_same_point_twice_in_one_process_starts_cold(tiny_model, tmp_path):
    overrides = (
        "study=single",
        f"model.path={tiny_model}",
        "prefix_caching=true",
        "workload.shared_prefix=32",
        "repeats=2",
        *QUIET,
    )
    assert sweep(tmp_path, *overrides, "case=a,b") == 0
    repeats = [
        repeat
        for path in tmp_path.rglob("point.json")
        for repeat in json.loads(path.read_text())["repeats"]
    ]
    assert (
        len(repeats) == 4
        and len({(repeat["prefix_hit_tokens"], repeat["steps"]) for repeat in repeats}) == 1
    )
    assert (
        repeats[0]["prefix_hit_tokens"] > 0
        and float(table(tmp_path)[0]["output_throughput_std"]) > 0
    )


GRID = (
    *SIMULATED,
    "workload=heavy_tail",
    "workload.num_requests=100",
    "chunk_size=128,512,null",
    "max_num_seqs=8,32",
)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    assert sweep(folder, *GRID) == 0
    return (folder / "results.csv").read_bytes()


@pytest.mark.parametrize(("signal_number", "status"), [(2, 130), (9, -9)], ids=["ctrl-c", "kill"])
def test_a_killed_sweep_resumes_to_the_same_table(
    tmp_path, capsys, undisturbed, signal_number, status
):
    restore_sigint = "import signal; signal.signal(2, signal.default_int_handler)"  # a background shell ignores it
    script = f"{restore_sigint}; from batchline_lab.cli import main; raise SystemExit(main())"
    with subprocess.Popen(
        [sys.executable, "-c", script, *GRID, f"output_dir={tmp_path}"],
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        while not (tmp_path / "results.csv").exists() and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(signal_number)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == status and 0 < len(table(tmp_path)) < 6
    assert sweep(tmp_path, *GRID) == 0
    assert (
        "from an earlier run" in capsys.readouterr().out
        and (tmp_path / "results.csv").read_bytes() == undisturbed
    )


@pytest.mark.parametrize(
    "launcher",
    [("hydra/launcher=joblib", "hydra.launcher.n_jobs=2"), ("hydra/launcher=submitit_local",)],
    ids=lambda x: x[0],
)
def test_a_launcher_gives_the_same_table(tmp_path, undisturbed, launcher):
    subprocess.run([*COMMAND, *GRID, *launcher, f"output_dir={tmp_path}"], check=True)
    assert (tmp_path / "results.csv").read_bytes() == undisturbed


def test_other_settings_or_a_changed_trace_are_never_mixed_in(tmp_path, capsys):
    trace = tmp_path / "trace (1).csv"
    for rows, chunk_size, reused in (
        (["5,2"], 64, False),
        (["5,2"], 32, False),
        (["5,2", "9,0", "999999,1"], 64, False),
        (["5,2"], 64, True),
    ):
        trace.write_text("\n".join(["input_len,output_len", *rows]))
        assert (
            sweep(
                tmp_path,
                *SIMULATED,
                "workload=trace",
                f"workload.path={trace}",
                f"chunk_size={chunk_size}",
            )
            == 0
        )
        printed = capsys.readouterr().out
        assert [(row["chunk_size"], row["failed"]) for row in table(tmp_path)] == [
            (str(chunk_size), str(len(rows) - 1))
        ]
        assert ("from an earlier run" in printed, "2 of 3 requests failed" in printed) == (
            reused,
            len(rows) == 3,
        )


def test_a_folder_in_use_or_of_a_newer_format_is_refused(tmp_path, capsys):
    assert sweep(tmp_path, *SIMULATED) == 0
    with FileLock(tmp_path / ".launches/lock"):
        assert sweep(tmp_path, *SIMULATED) == 2 and "in use" in capsys.readouterr().err
    next(tmp_path.rglob("point.json")).write_text('{"format_version": 99}')
    assert sweep(tmp_path, *SIMULATED) == 2 and "newer Batchline" in capsys.readouterr().err


def test_a_wandb_failure_loses_nothing_and_is_made_up_on_resume(tmp_path, monkeypatch):
    overrides, logged = (*SIMULATED[:3], "plots=false", "block_size=8,16"), []
    monkeypatch.setattr(tracking, "log_run", lambda *_: 1 / 0)
    assert sweep(tmp_path, *overrides) == 0 and len(table(tmp_path)) == 2
    monkeypatch.setattr(tracking, "log_run", lambda *arguments: logged.append(arguments))
    assert sweep(tmp_path, *overrides) == sweep(tmp_path, *overrides) == 0
    (*_, group, name, config, summary, steps), second = logged
    assert (group, name, config["block_size"], summary["timing"]) == (
        second[2],
        "block_size=8",
        8,
        "simulated",
    )
    assert len(steps["running"]) == summary["steps"]


def test_wandb_mode_and_thinning(monkeypatch, tmp_path):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert tracking.resolve_mode("auto") == "offline"
    (tmp_path / "netrc").write_text("machine api.wandb.ai login user password key")
    assert tracking.resolve_mode("auto") == "online"
    assert [row["step"] for row in tracking.thin({"start_s": np.zeros(500_000)})] == list(
        range(0, 500_000, 500)
    )


def test_the_best_setting_is_the_fastest_within_the_limits(tmp_path):
    overrides = (
        "workload=fixed",
        "workload.input_len=4000",
        "workload.num_requests=32",
        "chunk_size=128,512,8192",
    )
    assert sweep(tmp_path, *SIMULATED, *overrides, "slo.itl_ms=40,null") == 0
    assert {
        row["slo.itl_ms"]: row["chunk_size"] for row in table(tmp_path) if row["best"] == "True"
    } == {
        "40": "512",
        "": "8192",
    }


def test_mooncakes_hashes_give_prefix_hits(public_data, tmp_path):
    trace = (
        "workload=trace",
        f"workload.path={public_data}/traces/mooncake_conversation_trace.jsonl",
        "workload.num_requests=40",
    )
    assert sweep(tmp_path, *SIMULATED, *trace, "prefix_caching=false,true", "chunk_size=2048") == 0
    cold, cached = table(tmp_path)
    assert int(cold["prefix_hit_tokens"]) == 0 and int(cached["prefix_hit_tokens"]) >= 39 * 512
    assert float(cached["mean_ttft_ms"]) < float(cold["mean_ttft_ms"])


def test_text_stays_text_in_a_csv(tmp_path):
    write_rows(tmp_path / "results.csv", [{"text": '=cmd("x"),\nb', "number": -1.5}])
    assert table(tmp_path) == [{"text": '\'=cmd("x"),\nb', "number": "-1.5"}]


def test_the_wheel_sweeps_outside_the_checkout(tmp_path):
    from hatchling.builders.wheel import WheelBuilder

    zipfile.ZipFile(
        next(WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"]))
    ).extractall(tmp_path / "site")
    script = "import sys; sys.path.insert(0, 'site'); from batchline_lab import cli; print(cli.config_dir()); cli.main()"
    printed = subprocess.check_output(
        [sys.executable, "-c", script, *SIMULATED], cwd=tmp_path, text=True
    )
    assert (
        printed.startswith(str(tmp_path / "site"))
        and len(list(tmp_path.glob("outputs/*/results.csv"))) == 1
    )


def test_progress_names_a_point_as_it_was_typed(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    policy = "docs/examples/shortest_prompt_first.py:ShortestPromptFirst"
    assert sweep(tmp_path, *SIMULATED, f"policy=static,{policy}", "chunk_size=null,64") == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert f"[3/4] policy={policy} chunk_size=null" in shown and "\\" not in shown
