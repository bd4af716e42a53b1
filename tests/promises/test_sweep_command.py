"""Every released key, option, study, launcher, file and column of the sweep."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from batchline_lab.sweep.launch import Launch
from batchline_lab.sweep.settings import parse_settings
from support.offline_runs import offline_runs
from support.sweeps import COMMAND, ROOT, SIMULATED, column, sweep, table

EVERY_KEY = """
    block_size=8 chunk_size=64 max_num_seqs=4 num_blocks=500 max_model_len=1024 policy=dynamic
    kv_admission=reserve prefix_caching=true prefill_first=true pad_batches=false
    stream_early=true batch_timeout_ms=5 backend=reference dtype=bfloat16 kv_dtype=int8
    gpu_memory_fraction=0.8 random_weights=true cuda_graphs=false profiler_ranges=true
    measure_activations=true tensor_parallel=2 weight_dtype=fp8 engine_profile=sglang
    hardware.path=a100 model.path=Qwen/Qwen3-32B repeats=2 seed=1 case=mine
    workload.num_requests=4 workload.rate=9 workload.burstiness=0.5 workload.concurrency=3
    workload.shared_prefix=16 workload.max_tokens=8 workload.input_len=40 workload.output_len=6
    workload.input_cv=0.1 workload.output_cv=0.2 slo.ttft_ms=900 slo.tpot_ms=90 slo.itl_ms=95
    slo.e2el_ms=9000 slo.percentile=90 capacity.search=false capacity.max_queue_s=3
    capacity.tolerance=0.1 wandb.project=mine wandb.entity=us
""".split()
EVERY_OPTION = [
    "model=smollm2-135m,llama3-8b,qwen3-32b,mistral-7b",
    "hardware=h100,a100,rtx4090",
    "workload=chat,fixed,heavy_tail",
    "policy=continuous,dynamic,static,batchline.scheduling.Policy",
    f"policy=continuous,{ROOT}/docs/examples/shortest_prompt_first.py:ShortestPromptFirst",
    "kv_admission=paged,reserve,reserve_max",
    "backend=auto,triton,cpu,reference,flash",
    "dtype=auto,float32,float16,bfloat16",
    "kv_dtype=auto,fp8,int8",
    "engine_profile=vllm,trtllm,sglang",
    "weight_dtype=bf16,fp8",
    "chunk_size=32,null",
]
STUDIES = """
    ablation activations azure batch_size batch_size_sim blocks chunks chunks_capacity
    chunks_sim default mooncake policies policies_70b replacement reservation sarathi
    sarathi_capacity single timeline variance
""".split()
COLUMNS = """
    status completed failed duration total_input_tokens total_output_tokens request_throughput
    output_throughput request_goodput mean_ttft_ms median_ttft_ms p99_ttft_ms mean_tpot_ms
    median_tpot_ms p99_tpot_ms mean_itl_ms median_itl_ms p99_itl_ms mean_e2el_ms median_e2el_ms
    p99_e2el_ms timing device meets_slo unservable pareto best capacity_rps saturation_rps
    output_throughput_std slot_occupancy slot_efficiency flop_utilisation bandwidth_utilisation
    live_kv_share prefix_hit_rate median_queue_ms pool_blocks
""".split()
STEP_COLUMNS = """
    start_s scheduler_s model_s useful_tokens padded_tokens recomputed_tokens sampled_tokens
    running riding waiting blocks_in_use live_kv_share preemptions prefix_hit_tokens
    peak_activation_bytes
""".split()
INSTALLED = Path(sys.executable).with_name("batchline-sweep")


def test_every_key_reaches_the_stored_config(tmp_path):
    assert sweep(tmp_path, *SIMULATED, *EVERY_KEY) == 0
    (path,) = tmp_path.glob("points/*/point.json")
    config = json.loads(path.read_bytes())["config"]
    for override in EVERY_KEY:
        key, typed = override.split("=")
        section, _, name = key.rpartition(".")
        stored = config[section][name] if section else config[name]
        assert str(stored).lower() == typed.lower(), key


def test_every_key_of_a_trace(tmp_path, tiny_model):
    trace = tmp_path / "trace.csv"
    trace.write_text("timestamp,prompt\n0,hello\n4000,hi\n9000,not read\n")
    keys = {
        "path": trace,
        "num_requests": 2,
        "time_scale": 0.5,
        "time_unit": "ms",
        "output_len": 3,
        "tokenizer": tiny_model,
    }
    overrides = [f"workload.{key}={value}" for key, value in keys.items()]
    assert sweep(tmp_path / "out", *SIMULATED, "workload=trace", *overrides) == 0
    (point,) = (tmp_path / "out/points").iterdir()
    columns = ("arrival_s", "input_tokens", "output_tokens")
    requests = [[float(row[name]) for name in columns] for row in table(point, "requests.csv")]
    assert requests == [[0, 5, 3], [2, 2, 3]]


@pytest.mark.parametrize("options", EVERY_OPTION, ids=lambda options: options.partition("=")[0])
def test_every_option_of_a_key_runs(options, tmp_path):
    assert sweep(tmp_path, *SIMULATED, "workload.num_requests=2", options) == 0
    assert [row["completed"] for row in table(tmp_path)] == ["2"] * len(options.split(","))


def test_every_file_and_column_is_written(tmp_path):
    overrides = [
        "study=single",
        "executor=sim",
        "chunk_size=64,256",
        "max_num_seqs=2,4",
        "workload=trace",
        f"workload.path={ROOT}/docs/examples/twenty_requests.csv",
        "workload.max_tokens=4",
        "slo.ttft_ms=100",
        "capacity.search=true",
        "repeats=2",
        "plots=true",
        "wandb.mode=offline",
        f"output_dir={tmp_path}",
    ]
    subprocess.run([INSTALLED, *overrides], check=True)
    rows = table(tmp_path)
    assert len(rows) == 4
    assert set(COLUMNS) <= set(rows[0])
    kinds = [run.identity.job_type for run in offline_runs(tmp_path)]
    assert sorted(kinds) == ["point"] * 4 + ["sweep"]
    point = tmp_path / "points" / rows[0]["point"]
    for image in (
        tmp_path / "throughput_latency.png",
        tmp_path / "heat_maps.png",
        point / "timeline.png",
    ):
        assert image.read_bytes().startswith(b"\x89PNG")
    assert json.loads((point / "point.json").read_bytes())["format_version"] >= 1
    assert len(table(point, "requests.csv")) == 20
    assert set(STEP_COLUMNS) <= set(np.load(point / "steps.npz"))
    assert {"step", "slot", "request", "state"} <= set(np.load(point / "slots.npz"))


@pytest.mark.parametrize("launcher", ["joblib hydra.launcher.n_jobs=2", "submitit_local"])
def test_a_launcher_fills_the_same_table(launcher, tmp_path):
    grid = (*SIMULATED, "workload=heavy_tail", "workload.num_requests=9", "chunk_size=128,512,null")
    launched = [*f"hydra/launcher={launcher}".split(), f"output_dir={tmp_path}/launched"]
    subprocess.run([*COMMAND, *grid, *launched], check=True)
    assert sweep(tmp_path / "plain", *grid) == 0
    assert column(tmp_path / "launched", "chunk_size") == ["128", "512", ""]
    assert table(tmp_path / "launched") == table(tmp_path / "plain")


@pytest.mark.parametrize("study", STUDIES)
def test_a_released_study_gives_a_point_that_can_run(study, tmp_path, monkeypatch):
    """It stops at the study's first point. tests/paper runs today's studies whole."""
    checked = []

    def check_and_stop(_, grid_point):
        checked.append(parse_settings(grid_point.config))
        raise KeyboardInterrupt

    monkeypatch.setattr(Launch, "run_grid_point", check_and_stop)
    assert sweep(tmp_path, f"study={study}", "hydra.sweeper.max_batch_size=1") == 130
    assert [settings.study for settings in checked] == [study]


def test_the_help_offers_the_studies_that_exist_and_runs_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="0"):
        sweep("out", "--help")
    (listed,) = re.findall(r"^study: (.*)", capsys.readouterr().out, re.MULTILINE)
    assert listed.split(", ") == sorted(path.stem for path in ROOT.glob("conf/study/*.yaml"))
    assert list(tmp_path.iterdir()) == []
