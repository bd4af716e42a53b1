"""Fits what `block_size` costs to LLM-Inference-Bench's sweep of it, for vLLM on A100s."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, Field
from scipy.optimize import least_squares

from batchline_lab.simulation.cost_model import FLASH_BLOCK
from batchline_lab.simulation.hardware import Paging
from helpers.public_data import read_records

TABLE = "gpu/argonne_a100_block_size_sweep.csv"
# All four of its models have 32 layers and 32 query heads of 128. Only Llama 2 shares no KV head.
LAYERS = 32
HEADS = 32
HEAD_DIM = 128


class SweptRun(BaseModel):
    model: str = Field(alias="Model")
    gpus: int = Field(alias="Num of Hardware")
    length: int = Field(alias="Input Output Length")
    batch: int = Field(alias="Batch Size")
    block_size: int = Field(alias="KV Cache Block_size")
    seconds: float = Field(alias="Latency")

    def amounts(self) -> Paging:
        """What each coefficient multiplies, over the whole run."""
        keys = self.batch * self.length * 1.5 * self.length
        kv_heads = HEADS if "Llama-2" in self.model else 8
        reread_bytes = LAYERS * keys * 2 * (HEADS - kv_heads) * HEAD_DIM * 2 / self.gpus
        return Paging(
            per_block=keys / self.block_size,
            per_reread_byte=reread_bytes if self.block_size % FLASH_BLOCK else 0.0,
        )


class Change(NamedTuple):
    """From the same run with blocks of 16, as a share of that run's time."""

    amounts: np.ndarray
    measured: float

    def predicted(self, paging: Paging) -> float:
        return float(self.amounts @ paging)


def read_changes(data: Path) -> list[Change]:
    runs = read_records(data / TABLE, SweptRun)
    usual = {(run.model, run.batch): run for run in runs if run.block_size == FLASH_BLOCK}
    changes = []
    for run in runs:
        base = usual[run.model, run.batch]
        if run is not base:
            amounts = np.subtract(run.amounts(), base.amounts()) / base.seconds
            changes.append(Change(amounts, measured=run.seconds / base.seconds - 1))
    return changes


def fit_paging(data: Path) -> Paging:
    changes = read_changes(data)
    scale = np.array([1e-7, 1e-13])

    def errors(multiples: np.ndarray) -> list[float]:
        paging = Paging._make(multiples * scale)
        return [change.predicted(paging) - change.measured for change in changes]

    solution = least_squares(errors, x0=[1, 1], bounds=(0, np.inf), loss="soft_l1", f_scale=0.01)
    return Paging._make((solution.x * scale).tolist())
