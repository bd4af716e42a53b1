"""Reruns the paper's experiments, and rewrites paper/tables from their results."""

import argparse
import csv
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import numpy as np

from batchline_lab.results.answers import swept_axes
from batchline_lab.results.store import Store, write_csv, write_rows

ROOT = Path(__file__).resolve().parents[1]
TABLES = ROOT / "paper/tables"
MEASURED = ("timeline", "policies", "batch_size", "chunks", "activations")
SIMULATED = (
    "policies_70b",
    "ablation",
    "variance",
    "chunks_sim",
    "chunks_capacity",
    "blocks",
    "reservation",
    "batch_size_sim",
    "replacement",
)
# The studies that need public data, and the file that each reads.
FROM_TRACES = {
    "azure": "AzureLLMInferenceTrace_conv.csv",
    "mooncake": "mooncake_conversation_trace.jsonl",
    "sarathi": "sarathi_sharegpt_8k_lengths.csv",
    "sarathi_capacity": "sarathi_sharegpt_8k_lengths.csv",
}
STUDIES = (*MEASURED, *SIMULATED, *FROM_TRACES)
BENCHMARKS = ("kernel_errors", "traffic_audit", "microbenchmarks", "simulator")
KEPT = (
    *(
        "policy",
        "timing",
        "device",
        "completed",
        "failed",
        "output_throughput",
        "request_throughput",
        "capacity_rps",
    ),
    *(
        "median_ttft_ms",
        "mean_ttft_ms",
        "p99_ttft_ms",
        "median_tpot_ms",
        "p99_itl_ms",
        "mean_e2el_ms",
        "p99_e2el_ms",
    ),
    *(
        "slot_occupancy",
        "slot_efficiency",
        "flop_utilisation",
        "bandwidth_utilisation",
        "live_kv_share",
        "prefix_hit_rate",
    ),
    *("peak_running", "preemptions", "peak_activation_bytes", "meets_slo", "best"),
)


def python(*arguments: object, check: bool = True) -> int:
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, check=check).returncode


def _short(cell: str) -> str:
    try:
        return f"{float(f'{float(cell):.4g}'):.10g}" if "." in cell else cell
    except ValueError:
        return cell


def run_study(name: str, work: Path) -> None:
    fan_out = () if name in MEASURED else ("hydra/launcher=joblib",)
    python(
        "experiments/sweep.py",
        f"study={name}",
        f"output_dir={work / name}",
        "wandb.mode=disabled",
        "plots=false",
        *fan_out,
    )
    with (work / name / "results.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    store = Store(work / name)
    axes = swept_axes([record for row in rows if (record := store.load(row["point"]))])
    wanted = dict.fromkeys(
        (*axes, *(column + suffix for column in KEPT for suffix in ("", "_std")))
    )
    columns = [column for column in wanted if any(row.get(column) for row in rows)]
    table = [{column: _short(row[column]) for column in columns} for row in rows]
    slots = {
        row["policy"]: store.columns(row["point"], "slots")
        for row in rows
        if name in ("timeline", "replacement")
    }
    if name == "replacement":
        for row in table:
            held = slots[row["policy"]]
            row["ninth_request_joins_at"] = str(held["step"][held["request"] == 8].min() + 1)
    if name == "timeline":
        _write_stretches(slots)
    write_rows(TABLES / f"{name}.csv", table)


def _write_stretches(slots: dict[str, dict[str, np.ndarray]]) -> None:
    """One row for each unbroken stretch of steps that a request spends in one state."""
    stretches: list[list[object]] = []
    for policy, held in slots.items():
        for request, state in sorted(
            set(zip(held["request"].tolist(), held["state"].tolist(), strict=True))
        ):
            own = (held["request"] == request) & (held["state"] == state)
            for steps in np.split(
                held["step"][own], np.flatnonzero(np.diff(held["step"][own]) > 1) + 1
            ):
                stretches.append(
                    [policy, request, held["slot"][own][0], state, steps[0], len(steps)]
                )
    write_csv(
        TABLES / "timeline_slots.csv",
        ("policy", "request", "slot", "state", "first_step", "steps"),
        stretches,
    )


def run_benchmark(name: str, work: Path, data: Path) -> None:
    """A missed target is a result like any other, so only a missing table counts as a failure."""
    (out := work / name).mkdir(parents=True, exist_ok=True)
    if name == "simulator":
        python("bench/validate_simulator.py", "--data", data, "--out", out, check=False)
        names: Sequence[str] = [
            f"simulator_{part}"
            for part in ("speed", "h100", "h100_points", "rtx4090", "rtx4090_series", "local")
        ]
    elif name == "microbenchmarks":
        python(
            "-m",
            "pytest",
            "bench",
            "-q",
            "--benchmark-quiet",
            "--benchmark-json",
            out / "all.json",
            check=False,
        )
        report = json.loads((out / "all.json").read_text())
        rows = [
            entry["extra_info"] | {"device": report["batchline"]["device"]}
            for entry in report["benchmarks"]
        ]
        write_rows(
            out / f"{name}.csv",
            [{key: _short(str(value)) for key, value in row.items()} for row in rows],
        )
        names = [name]
    else:
        python(f"bench/{name}.py", "--csv", out / f"{name}.csv", check=False)
        names = [name]
    for table in names:
        shutil.copyfile(out / f"{table}.csv", TABLES / f"{table}.csv")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=(*STUDIES, *BENCHMARKS), default=(*STUDIES, *BENCHMARKS)
    )
    parser.add_argument(
        "--work",
        type=Path,
        default=ROOT / f"outputs/paper_{datetime.now():%Y-%m-%d_%H-%M-%S}",
        help="an earlier folder resumes",
    )
    options = parser.parse_args()
    data, work = ROOT / os.environ.get("BATCHLINE_DATA", "../shared/data"), options.work.resolve()
    needs = {name: data / "traces" / file for name, file in FROM_TRACES.items()} | {
        "simulator": data / "gpu"
    }
    for name in options.only:
        if name in needs and not needs[name].exists():
            print(
                f"{name}: kept its committed table, as {needs[name]} is missing. docs/data.md says where to get it."
            )
            continue
        start = time.monotonic()
        run_study(name, work) if name in STUDIES else run_benchmark(name, work, data)
        print(f"{name}: done in {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
