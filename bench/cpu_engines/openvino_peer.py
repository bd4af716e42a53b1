"""OpenVINO GenAI's ContinuousBatchingPipeline as a peer."""

import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import openvino
import openvino_genai

from cpu_engines.turns import Generate, Output, Setup, converted, serve
from harness.workloads import BenchRequest

PROPERTIES: dict[str, dict[str, object]] = {
    "exact": {
        "INFERENCE_PRECISION_HINT": "f32",
        "KV_CACHE_PRECISION": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    },
    "bfloat16": {
        "INFERENCE_PRECISION_HINT": "bf16",
        "KV_CACHE_PRECISION": "bf16",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    },
    "defaults": {},
}
CACHE_BLOCK = 32  # tokens, on a CPU


def _export(model: str, target: Path) -> None:
    """Export a model with the defaults, which turn one of over a billion weights into INT8.

    A smaller one keeps 16-bit weights, which run faster than a float32 export and as exactly.
    """
    command = [sys.executable, "-m", "optimum.commands.optimum_cli", "export", "openvino"]
    flags = ["--task", "text-generation-with-past"]
    subprocess.run([*command, "--model", model, *flags, str(target)], check=True)


def _properties(mode: str) -> Mapping[str, object]:
    has_bfloat16 = "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    if mode == "bfloat16" and not has_bfloat16:  # it would then refuse a bfloat16 cache
        return PROPERTIES[mode] | {"KV_CACHE_PRECISION": "f32"}
    return PROPERTIES[mode]


def _greedy(request: BenchRequest) -> object:
    config = openvino_genai.GenerationConfig()
    config.max_new_tokens = request.max_new_tokens
    config.ignore_eos = True
    return config


def load(setup: Setup) -> Generate:
    scheduling = openvino_genai.SchedulerConfig()
    scheduling.max_num_seqs = setup.slots
    scheduling.max_num_batched_tokens = setup.step_tokens
    scheduling.dynamic_split_fuse = True
    scheduling.enable_prefix_caching = False
    scheduling.num_kv_blocks = 2 * setup.slots * (setup.max_tokens // CACHE_BLOCK + 1)
    pipeline = openvino_genai.ContinuousBatchingPipeline(
        converted(setup, "openvino", lambda target: _export(setup.model, target)),
        scheduling,
        "CPU",
        {**_properties(setup.mode), "INFERENCE_NUM_THREADS": setup.threads},
    )

    def generate(requests: Sequence[BenchRequest]) -> Output:
        prompts = [openvino.Tensor(np.array([each.prompt_ids], np.int64)) for each in requests]
        results = pipeline.generate(prompts, list(map(_greedy, requests)))
        return Output([list(result.m_generation_ids[0]) for result in results])

    return generate


if __name__ == "__main__":
    serve(load)
