"""Replays a real vLLM run on an RTX 4090, which fills its KV pool, in the simulator."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from batchline.config import EngineConfig
from batchline.simulation.cost_model import CostModel
from batchline.simulation.executor import simulated_engine
from batchline.simulation.hardware import Hardware, Overhead
from batchline.spec.shape import load_shape
from batchline_lab.measure.replay import replay
from batchline_lab.workloads.build import Item
from helpers.operator_tables import REPLAY, read_rows


class Comparison(NamedTuple):
    means: dict[str, tuple[float, float]]  # real and simulated, in ms
    series: list[dict[str, float]]  # one row a second


def compare(data: Path, hardware: Hardware, overhead: Overhead) -> Comparison:
    meta = json.loads((data / REPLAY / "meta.json").read_bytes())
    real = [
        json.loads(line) for line in (data / REPLAY / "requests.jsonl").read_text().splitlines()
    ]
    real.sort(key=lambda request: request["queued_ts"])  # `arrival_time` is on another clock
    config = EngineConfig(
        block_size=meta["kv_cache"]["block_size"],
        num_blocks=meta["kv_cache"]["num_gpu_blocks"],
        prefix_caching=meta["kv_cache"]["enable_prefix_caching"],
        chunk_size=meta["engine_kwargs"]["max_num_batched_tokens"],
        max_num_seqs=meta["engine_kwargs"]["max_num_seqs"],
    )
    shape = load_shape(meta["model"], prefer_built_in=True)
    # The prompts are unknown, so each is distinct: only a preempted request finds cached blocks.
    items = [
        Item(r["queued_ts"] - real[0]["queued_ts"], [i] * r["input_toks"], r["output_toks"])
        for i, r in enumerate(real)
    ]
    run = replay(simulated_engine(config, CostModel(shape, hardware, overhead)), items, shape.vocab)

    ttft = np.mean([r["first_token_ts"] - r["queued_ts"] for r in real])
    tpot = np.mean(
        [(r["last_token_ts"] - r["first_token_ts"]) / (r["output_toks"] - 1) for r in real]
    )
    means = {
        name: (1000 * float(value), float(run.requests[f"{name}_ms"].mean()))
        for name, value in (("tpot", tpot), ("ttft", ttft))
    }
    series = []
    for row in read_rows(data / REPLAY / "timeseries.csv"):
        step = run.steps["start_s"].searchsorted(float(row["t"])) - 1
        busy = float(row["t"]) <= run.steps["start_s"][-1]
        series.append(
            {
                "time_s": float(row["t"]),
                "real_waiting": float(row["waiting"]),
                "simulated_waiting": busy * float(run.steps["waiting"][step]),
                "real_pool_percent": round(float(row["kv_cache_pct"]), 1),
                "simulated_pool_percent": busy
                * round(
                    100
                    * float(run.steps["blocks_in_use"][step])
                    / meta["kv_cache"]["num_gpu_blocks"],
                    1,
                ),
            }
        )
    return Comparison(means, series)


def draw(panel: Axes, series: Sequence[Mapping[str, float]], name: str) -> None:
    """`name` is waiting or pool_percent."""
    for origin, style in (("real", "k-"), ("simulated", "C2--")):
        panel.plot(
            [row["time_s"] for row in series],
            [row[f"{origin}_{name}"] for row in series],
            style,
            label=origin,
        )
    panel.set(
        xlabel="Time (s)", ylabel="Requests waiting" if name == "waiting" else "KV pool in use (%)"
    )
    panel.legend(loc="lower center")
