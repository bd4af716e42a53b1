"""Replays published end-to-end H100 measurements in the simulator, and fits engines' overheads."""

import zlib
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple, NotRequired

import numpy as np
from scipy.optimize import least_squares
from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12

from batchline.config import EngineConfig
from batchline.simulation.cost_model import CostModel
from batchline.simulation.executor import simulated_engine
from batchline.simulation.hardware import Overhead, load_hardware
from batchline.spec.loading import load_spec
from batchline_lab.measure.replay import Run, replay
from batchline_lab.workloads.build import Item
from helpers.public_data import read_records

ENGINES = ("vllm", "trtllm", "sglang")
# The measurements state no engine settings. These are assumed, as are an FP8 cache beside FP8
# weights and SGLang's running of prefills first.
CHUNK_SIZE = 8192
REQUESTS_PER_CLIENT = 10


class Measurement(TypedDict):
    """A row of e2e_points.csv."""

    id: str
    model: str
    engine: str
    dtype: str
    tp: int
    load: str
    concurrency: int
    input_len: int
    output_len: int
    ttft_ms: NotRequired[float]
    tpot_ms: NotRequired[float]  # in a closed loop
    batch_latency_s: NotRequired[float]  # otherwise


class Prediction(NamedTuple):
    latency_ms: float  # mean TPOT in a closed loop; the batch's latency otherwise
    ttft_ms: float
    # The steps within that latency, and the sequences in them: what the two overheads multiply.
    steps: float
    sequences: float


def read_points(data: Path) -> list[Measurement]:
    return read_records(data / "gpu/e2e_points.csv", Measurement)


def is_for_fitting(point: Measurement) -> bool:
    """A fixed fifth of the points. Errors are reported on the others."""
    return zlib.crc32(point["id"].encode()) % 5 == 0


def is_closed_loop(point: Measurement) -> bool:
    return point["load"] == "closed_loop"


def measured_latency_ms(point: Measurement) -> float:
    if is_closed_loop(point):
        return point["tpot_ms"]
    return 1000 * point["batch_latency_s"]


def _simulate(point: Measurement, overhead: Overhead) -> Run:
    model = "Qwen/Qwen3-32B" if "Qwen3" in point["model"] else "meta-llama/Llama-3.1-8B"
    spec = load_spec(model, prefer_built_in=True)
    fp8 = point["dtype"] == "fp8"
    kv_dtype = "fp8" if fp8 else "auto"
    config = EngineConfig(
        chunk_size=CHUNK_SIZE,
        max_num_seqs=point["concurrency"],
        kv_dtype=kv_dtype,
        prefill_first=point["engine"] == "sglang",
    )
    costs = CostModel(
        spec=spec,
        hardware=load_hardware("h100"),
        overhead=overhead,
        tensor_parallel=point["tp"],
        weight_dtype="fp8" if fp8 else "bf16",
        kv_dtype=kv_dtype,
    )
    item = Item(arrival=0.0, prompt=[0] * point["input_len"], output_len=point["output_len"])
    count = point["concurrency"]
    if is_closed_loop(point):
        count *= REQUESTS_PER_CLIENT
    return replay(
        engine=simulated_engine(config=config, costs=costs),
        items=[item] * count,
        vocab=spec.vocab,
        concurrency=point["concurrency"],
        closed_loop=is_closed_loop(point),
    )


def _steps_ending_at(run: Run, after_arrival_ms: np.ndarray) -> np.ndarray:
    """For each request, the index of the step that ends this long after it arrived."""
    ends = run.steps["start_s"] + run.steps["model_s"]
    moments = run.requests["arrival_s"] + after_arrival_ms / 1000
    return np.asarray(ends.searchsorted(moments - 1e-7))  # the margin absorbs rounding


def predict(point: Measurement, overhead: Overhead) -> Prediction:
    run = _simulate(point, overhead)
    running = run.steps["running"]
    ttft_ms = run.requests["ttft_ms"].mean()
    if not is_closed_loop(point):
        return Prediction(
            latency_ms=run.requests["e2el_ms"].max(),
            ttft_ms=ttft_ms,
            steps=len(running),
            sequences=running.sum(),
        )
    first = _steps_ending_at(run, run.requests["ttft_ms"])
    last = _steps_ending_at(run, run.requests["e2el_ms"])
    sequences_so_far = running.cumsum()
    later_tokens = point["output_len"] - 1
    return Prediction(
        latency_ms=run.requests["tpot_ms"].mean(),
        ttft_ms=ttft_ms,
        steps=(last - first).mean() / later_tokens,
        sequences=(sequences_so_far[last] - sequences_so_far[first]).mean() / later_tokens,
    )


def predict_all(points: Sequence[Measurement], overheads: Sequence[Overhead]) -> list[Prediction]:
    with ProcessPoolExecutor() as workers:
        return list(workers.map(predict, points, overheads))


def fit_overhead(points: Sequence[Measurement]) -> Overhead:
    """No arrival depends on the clock here, so a latency is linear in the overheads.

    One run without them therefore gives it for all their values.
    """
    predictions = predict_all(points, [Overhead()] * len(points))
    base_ms = np.array([prediction.latency_ms for prediction in predictions])
    steps = np.array([prediction.steps for prediction in predictions])
    sequences = np.array([prediction.sequences for prediction in predictions])
    measured_ms = np.array([measured_latency_ms(point) for point in points])

    def log_errors(overheads_ms: np.ndarray) -> np.ndarray:
        per_step, per_sequence = overheads_ms
        predicted_ms = base_ms + per_step * steps + per_sequence * sequences
        return np.asarray(np.log(predicted_ms / measured_ms))

    solution = least_squares(
        log_errors,
        x0=[0.5, 0.005],
        bounds=(0, np.inf),
        loss="soft_l1",
        f_scale=0.05,
    )
    per_step, per_sequence = (solution.x / 1000).round(8).tolist()
    return Overhead(per_step=per_step, per_sequence=per_sequence)
