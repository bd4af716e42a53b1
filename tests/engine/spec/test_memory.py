"""The pool leaves room for the largest step that the settings allow, and for no more."""

from dataclasses import replace

import pytest
import torch

from batchline import LLM, SamplingParams
from batchline.checks import SettingError
from batchline.config import EngineConfig
from batchline.runtime.kv_cache import BYTES_PER_LOGIT
from batchline.spec.loading import load_spec
from batchline.spec.memory import (
    GIB,
    ElementBytes,
    Memory,
    activation_bytes,
    largest_step,
    size_pool,
)
from batchline_lab.measure.replay import replay
from batchline_lab.simulation.cost_model import RUNTIME_BYTES, CostModel
from batchline_lab.simulation.executor import simulated_engine
from batchline_lab.simulation.hardware import Overhead, load_hardware
from batchline_lab.workloads.build import Item

LLAMA = load_spec("meta-llama/Llama-3.1-8B", prefer_built_in=True)
# Its sizes in bfloat16, worked out by hand.
WEIGHTS = 16_059_990_016
BLOCK = 2 * 2**20
TOKEN = 2 * (4 * 4096 + 3 * 14336)
ROW = 32 * 128_256
UNCHUNKED = {"chunk_size": None, "max_model_len": 4096, "max_num_seqs": 256}


def blocks(**settings):
    sizes = ElementBytes(layer_weights=2, activations=2, cache=2, logit=32)
    memory = Memory(name="here", free=80 * GIB, total=80 * GIB, is_gpu=True)
    return size_pool(LLAMA, EngineConfig(gpu_memory_fraction=1, **settings), sizes, memory)


@pytest.mark.parametrize(
    ("settings", "tokens", "rows"),
    [
        ({"chunk_size": 2048, "max_num_seqs": 256}, 2048, 256),
        ({"chunk_size": 64, "max_num_seqs": 256}, 64, 64),
        ({"chunk_size": 8192, "max_num_seqs": 1, "max_model_len": 512}, 512, 1),
        ({"chunk_size": None, "max_num_seqs": 4, "max_model_len": 4096}, 16384, 4),
    ],
)
def test_the_budget_or_the_slots_and_the_context_bound_a_step(settings, tokens, rows):
    assert blocks(**settings) == (80 * GIB - WEIGHTS - tokens * TOKEN - rows * ROW) // BLOCK


@pytest.mark.parametrize("max_model_len", [4096, None])
def test_otherwise_the_pool_bounds_it(max_model_len):
    expected = (80 * GIB - WEIGHTS - 256 * ROW) // (BLOCK + 16 * TOKEN)
    assert blocks(**UNCHUNKED | {"max_model_len": max_model_len}) == expected


def test_a_given_pool_that_allows_too_large_a_step_is_refused_with_the_cause():
    assert blocks(**UNCHUNKED | {"chunk_size": 8192}, num_blocks=28_000) == 28_000
    with pytest.raises(SettingError, match=r"activations 50.54 GiB.* 448000 tokens .*chunk_size"):
        blocks(**UNCHUNKED, num_blocks=28_000)


@pytest.mark.parametrize("gpu", ["h100", "rtx4090"])
def test_every_step_of_a_simulated_burst_fits_its_gpu(gpu):
    hardware = load_hardware(gpu)
    engine = simulated_engine(EngineConfig(**UNCHUNKED), CostModel(LLAMA, hardware, Overhead()))
    run = replay(engine, [Item(arrival=0, prompt=[0] * 512, output_len=2)] * 256, vocab=1)
    assert set(run.requests["finish_reason"]) == {"length"}
    largest = int((run.steps["useful_tokens"] + run.steps["recomputed_tokens"]).max())
    held = WEIGHTS + RUNTIME_BYTES + engine.scheduler.pool.num_blocks * BLOCK
    assert held + largest * TOKEN <= 0.9 * hardware.memory_bytes


@pytest.mark.parametrize(("prompts", "length"), [(4, 255), (64, 1)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_estimate_bounds_a_real_models_peak(tiny_model, prompts, length, dtype):
    llm = LLM(
        tiny_model,
        backend="cpu",
        dtype=dtype,
        chunk_size=None,
        max_num_seqs=prompts,
        max_model_len=length + 1,
        measure_activations=True,
    )
    costly = SamplingParams(top_p=0.9, logprobs=20)
    for seed in range(prompts):
        llm.add_request([1] * length, replace(costly, seed=seed))
    peak = llm.engine.step().peak_activation_bytes
    size = getattr(torch, dtype).itemsize
    sizes = ElementBytes(size, size, size, logit=BYTES_PER_LOGIT, on_cpu=True)
    step = largest_step(llm.config, length + 1, llm.executor.num_blocks)
    assert 1 <= activation_bytes(llm.executor.spec, sizes, step) / peak < 3
