"""Executors and steps for counting and timing the host's share of the Triton path."""

import json
import tempfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import torch

from batchline import SamplingParams
from batchline.config import EngineConfig
from batchline.runtime.backends import triton_backend
from batchline.runtime.executor import ModelExecutor
from batchline.scheduling import Request, make_scheduler
from batchline.scheduling.plan import Plan, synthetic_span
from batchline.spec.loading import load_config
from batchline_lab.simulation.executor import zero_tokens

BLOCK_SIZE = 16
CONTEXT = 4096
SAMPLING = SamplingParams(temperature=0.8, top_k=40, top_p=0.9, logprobs=5)
# The host's work depends on none of these, and the heads stay those of Llama-3-8B.
NARROW = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 2048, "head_dim": 128}


def narrow_llama(layers: int, device: str, num_blocks: int = 4, **settings: Any) -> ModelExecutor:
    """Its pool is tiny, so its launches must be stubbed out or compiled without being run."""
    fields = dict(load_config("meta-llama/Llama-3.1-8B", prefer_built_in=True).fields)
    config = EngineConfig(num_blocks=num_blocks, random_weights=True, **settings)
    with tempfile.TemporaryDirectory() as folder:
        shape = fields | NARROW | {"num_hidden_layers": layers}
        Path(folder, "config.json").write_text(json.dumps(shape))
        backend = triton_backend(config, torch.device("meta"), torch.bfloat16)  # a GPU's tiles
        return ModelExecutor(folder, config, backend._replace(device=torch.device(device)))


def step_of(decodes: int = 0, prompts: int = 0, chunks: int = 0) -> Plan:
    """Contexts are long enough for every split and merge to be launched."""
    shapes = [(CONTEXT, 1)] * decodes + [(0, 64)] * prompts + [(CONTEXT, 64)] * chunks
    spans = []
    for number, (start, length) in enumerate(shapes):
        blocks = tuple(range(-(-(start + length) // BLOCK_SIZE)))
        span = synthetic_span(start, length, blocks, number)
        spans.append(span._replace(params=SAMPLING))
    return Plan(tuple(spans))


def long_decodes(seqs: int) -> Iterator[Plan]:
    """The scheduler's own steps, over contexts of about CONTEXT that take new blocks in turn."""
    config = EngineConfig(block_size=BLOCK_SIZE, chunk_size=None, max_num_seqs=seqs)
    scheduler = make_scheduler(config, num_blocks=seqs * CONTEXT, max_model_len=2 * CONTEXT)
    for index in range(seqs):
        prompt = [0] * (CONTEXT + index % BLOCK_SIZE)
        scheduler.add(Request(index, prompt, SamplingParams(max_tokens=CONTEXT)))
    for step in count():
        plan = scheduler.plan(step)
        if step:
            yield plan
        scheduler.commit(plan, zero_tokens(plan), step)
