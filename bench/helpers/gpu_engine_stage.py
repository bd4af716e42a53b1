"""The GPU suite's engine stage: output tokens per second, without and with CUDA graphs."""

import json
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from batchline import LLM, SamplingParams
from batchline.runtime.decode_graphs import DecodeGraphs
from batchline.spec.loading import load_config
from helpers.gpu_stage_file import Stage

LLAMA = "meta-llama/Llama-3.1-8B"
TOY_SHAPE = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "vocab_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
}


class Load(NamedTuple):
    batches: tuple[int, ...]
    prompt_tokens: int
    output_tokens: int


class EngineTrial(NamedTuple):
    shape: str
    graphs: bool
    batch: int


class Throughput(NamedTuple):
    output_tokens_per_s: float


FULL_LOAD = Load(batches=(1, 16, 64), prompt_tokens=512, output_tokens=128)
TOY_LOAD = Load(batches=(3,), prompt_tokens=4, output_tokens=3)


def time_engine(stage: Stage) -> None:
    load = TOY_LOAD if stage.rehearse else FULL_LOAD
    largest_batch = max(load.batches)
    llm = _random_llama(largest_batch, toy=stage.rehearse)
    graphs = llm.executor.graphs or DecodeGraphs(
        forward=llm.executor.model.forward,
        device=llm.executor.backend.device,
        max_batch=largest_batch,
        table_width=8,
        capture=lambda forward: forward,
    )
    for use_graphs in (False, True):
        llm.executor.graphs = graphs if use_graphs else None
        llm.executor.warm_up()
        for batch in load.batches:
            trial = EngineTrial(shape=LLAMA, graphs=use_graphs, batch=batch)
            with stage.measuring(trial, required=True) as keep:
                keep(_throughput(llm, batch, load))
                if not graphs.enabled:
                    raise RuntimeError("the graphs fell back to eager; see the warning in log.txt")


def _random_llama(max_num_seqs: int, toy: bool) -> LLM:
    config = dict(load_config(LLAMA, prefer_built_in=True).fields)
    if toy:
        config = config | TOY_SHAPE
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return LLM(
            folder,
            backend="triton",
            random_weights=True,
            chunk_size=2048,
            max_num_seqs=max_num_seqs,
            num_blocks=4096,
        )


def _throughput(llm: LLM, batch: int, load: Load) -> Throughput:
    prompts = [[1] * load.prompt_tokens] * batch
    llm.generate(prompts, SamplingParams(max_tokens=2, temperature=0))  # compiles for this batch
    params = SamplingParams(max_tokens=load.output_tokens, temperature=0, ignore_eos=True)
    start = time.perf_counter()
    outputs = llm.generate(prompts, params)
    seconds = time.perf_counter() - start
    return Throughput(sum(len(output.token_ids) for output in outputs) / seconds)
