"""Replays published end-to-end H100 measurements in the simulator, and fits each engine's two overheads."""

import zlib
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from batchline.config import EngineConfig
from batchline.simulation.cost_model import CostModel
from batchline.simulation.executor import simulated_engine
from batchline.simulation.hardware import Overhead, load_hardware
from batchline.spec.shape import load_shape
from batchline_lab.measure.replay import replay
from batchline_lab.workloads.build import Item
from helpers.operator_tables import read_rows

Row = dict[str, str]
ENGINES = ("vllm", "trtllm", "sglang")
# The measurements state no engine settings. These are assumed, as are an FP8 cache beside FP8 weights
# and SGLang's running of prefills first.
CHUNK_SIZE = 8192
REQUESTS_PER_CLIENT = 10


class Prediction(NamedTuple):
    latency_ms: float  # mean TPOT in a closed loop; the batch's latency otherwise
    ttft_ms: float
    # The steps within that latency, and the sequences in them: what the two overheads multiply.
    steps: float
    sequences: float


def read_points(data: Path) -> list[Row]:
    return read_rows(data / "gpu/e2e_points.csv")


def is_for_fitting(row: Row) -> bool:
    """A fixed fifth of the rows. Errors are reported on the others."""
    return zlib.crc32(row["id"].encode()) % 5 == 0


def measured_latency_ms(row: Row) -> float:
    return (
        float(row["tpot_ms"])
        if row["load"] == "closed_loop"
        else 1000 * float(row["batch_latency_s"])
    )


def predict(row: Row, overhead: Overhead) -> Prediction:
    shape = load_shape(
        "Qwen/Qwen3-32B" if "Qwen3" in row["model"] else "meta-llama/Llama-3.1-8B",
        prefer_built_in=True,
    )
    clients, closed_loop, fp8 = (
        int(row["concurrency"]),
        row["load"] == "closed_loop",
        row["dtype"] == "fp8",
    )
    kv_dtype, prefill_first = "fp8" if fp8 else "auto", row["engine"] == "sglang"
    config = EngineConfig(
        chunk_size=CHUNK_SIZE, max_num_seqs=clients, kv_dtype=kv_dtype, prefill_first=prefill_first
    )
    costs = CostModel(
        shape, load_hardware("h100"), overhead, int(row["tp"]), "fp8" if fp8 else "bf16", kv_dtype
    )
    items = [Item(0.0, [0] * int(row["input_len"]), int(row["output_len"]))] * (
        clients * (REQUESTS_PER_CLIENT if closed_loop else 1)
    )
    run = replay(simulated_engine(config, costs), items, shape.vocab, clients, closed_loop)
    requests, running = run.requests, run.steps["running"]
    if not closed_loop:
        return Prediction(
            requests["e2el_ms"].max(), requests["ttft_ms"].mean(), len(running), running.sum()
        )
    step_ends = run.steps["start_s"] + run.steps["model_s"]
    first, last = (
        step_ends.searchsorted(requests["arrival_s"] + requests[name] / 1000 - 1e-7)
        for name in ("ttft_ms", "e2el_ms")
    )
    steps, sequences = (
        (total[last] - total[first]).mean() / (int(row["output_len"]) - 1)
        for total in (np.arange(len(running)), running.cumsum())
    )
    return Prediction(requests["tpot_ms"].mean(), requests["ttft_ms"].mean(), steps, sequences)


def predict_all(rows: Sequence[Row], overheads: Sequence[Overhead]) -> list[Prediction]:
    with ProcessPoolExecutor() as workers:
        return list(workers.map(predict, rows, overheads))


def fit_overhead(rows: Sequence[Row]) -> Overhead:
    """No arrival depends on the clock here, so a latency is linear in the overheads and one run gives it."""
    base, _, steps, sequences = np.array(predict_all(rows, [Overhead()] * len(rows))).T
    measured = np.array([measured_latency_ms(row) for row in rows])

    def log_errors(milliseconds: np.ndarray) -> np.ndarray:
        return np.asarray(
            np.log((base + milliseconds[0] * steps + milliseconds[1] * sequences) / measured)
        )

    fitted = least_squares(
        log_errors, [0.5, 0.005], bounds=(0, np.inf), loss="soft_l1", f_scale=0.05
    ).x
    return Overhead(*(float(x) for x in (fitted / 1000).round(8)))
