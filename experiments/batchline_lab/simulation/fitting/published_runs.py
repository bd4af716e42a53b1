"""Reads published end-to-end runs, with the settings under which the simulator repeats each."""

from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel

from batchline.config import EngineConfig
from batchline_lab.simulation.public_data.sources import read_records
from batchline_lab.workloads.settings import WorkloadSettings

TABLES = ("gpu/e2e_points.csv", "gpu/e2e_points_2.csv")
# The InferenceX harness states these. For the others they are assumed.
CHUNK_SIZE = 8192
REQUESTS_PER_CLIENT = 10
RANGE_RATIO = 0.8  # InferenceX alone


class Model(NamedTuple):
    name: str
    path: str  # built in, or a file of the public data


# By a part of the published name. Llama 3 and 3.1 have the same shapes, so they are one model.
MODELS = {
    "-8B": Model("llama3-8b", "meta-llama/Llama-3.1-8B"),
    "-70B": Model("llama3-70b", "meta-llama/Llama-3.1-70B"),
    "Qwen3-32B": Model("qwen3-32b", "Qwen/Qwen3-32B"),
    "Mixtral": Model("mixtral-8x7b", "mistralai/Mixtral-8x7B-v0.1"),
    "Qwen3-235B": Model("qwen3-235b-a22b", "configs/Qwen3-235B-A22B-FP8.json"),
    "MiniMax-M2.5": Model("minimax-m2.5", "configs/MiniMax-M2.5.json"),
}


class PublishedRun(BaseModel):
    """A published run is a row of either table."""

    id: str
    gpu: str
    model: str
    engine: Literal["vllm", "trtllm", "sglang"]
    engine_version: str = ""
    dtype: str
    tp: int
    load: str
    concurrency: int
    input_len: int
    output_len: int
    ttft_ms: float | None = None
    tpot_ms: float | None = None  # in a closed loop
    batch_latency_s: float | None = None  # otherwise
    harness: str = ""
    moe_tp_size: int = 1
    moe_ep_size: int = 1

    @property
    def hardware(self) -> str:
        return self.gpu.removesuffix("-SXM").lower()

    @property
    def known_model(self) -> Model:
        (model,) = (model for part, model in MODELS.items() if part in self.model)
        return model

    @property
    def is_closed_loop(self) -> bool:
        return self.load == "closed_loop"

    @property
    def has_known_protocol(self) -> bool:
        return self.harness == "inferencex"

    @property
    def is_for_fitting(self) -> bool:
        """Return False for vLLM's one-batch runs, which are of the engine before its rewrite."""
        return self.is_closed_loop or self.engine != "vllm"

    @property
    def has_data_parallel_attention(self) -> bool:
        """Return whether its experts span more GPUs than its attention, which no setting does."""
        return self.moe_tp_size * self.moe_ep_size > self.tp

    @property
    def latency_ms(self) -> float:
        """Return the mean TPOT in a closed loop, and the batch's latency otherwise."""
        if self.tpot_ms is not None:
            return self.tpot_ms
        assert self.batch_latency_s is not None
        return 1000 * self.batch_latency_s

    @property
    def weight_dtype(self) -> str:
        return "fp8" if self.dtype == "fp8" else "bf16"

    def model_path(self, data: Path) -> str:
        path = self.known_model.path
        return str(data / path) if path.endswith(".json") else path

    def engine_config(self) -> EngineConfig:
        return EngineConfig(
            chunk_size=CHUNK_SIZE,
            max_num_seqs=self.concurrency,
            kv_dtype="fp8" if self._has_fp8_cache() else "auto",
            prefill_first=self.engine == "sglang",
            overlap=self._overlaps(),
        )

    def workload(self) -> WorkloadSettings:
        return WorkloadSettings(
            name="fixed",
            num_requests=self.concurrency * (REQUESTS_PER_CLIENT if self.is_closed_loop else 1),
            concurrency=self.concurrency,
            input_len=self.input_len,
            output_len=self.output_len,
            range_ratio=RANGE_RATIO if self.has_known_protocol else 1.0,
        )

    def _has_fp8_cache(self) -> bool:
        """Guess the cache's dtype. InferenceX's runs before 0.19 queue as a 16-bit one would."""
        if self.has_known_protocol:
            return self.engine_version == "0.19.0"
        return self.dtype == "fp8"

    def _overlaps(self) -> bool:
        """Guess the mode. One-batch engines could not overlap, and vLLM 0.12 only if asked."""
        return self.has_known_protocol or (self.is_closed_loop and self.engine != "vllm")


def read_runs(data: Path) -> list[PublishedRun]:
    """Return the published runs that the simulator has the settings for."""
    runs = [run for table in TABLES for run in read_records(data / table, PublishedRun)]
    return [run for run in runs if not run.has_data_parallel_attention]
