"""What both engines of the GPU suite are given: a model's shape, settings, and requests."""

import json
import random
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from batchline.spec.loading import load_config

LLAMA = "meta-llama/Llama-3.1-8B"
TOY_SHAPE = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "vocab_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
}


class Settings(NamedTuple):
    """By the names of `batchline.LLM`."""

    max_num_seqs: int
    chunk_size: int = 2048
    block_size: int = 16
    num_blocks: int = 4096
    max_model_len: int = 4096
    prefix_caching: bool = False


class Job(NamedTuple):
    prompt: list[int]
    output_tokens: int


class Load(NamedTuple):
    """All the jobs arrive at once."""

    name: str
    batch: int  # the most that run together
    jobs: list[Job]


class Trial(NamedTuple):
    """The labels of a row of engine.json. None stands for a peer's own default."""

    shape: str
    graphs: bool | None
    batch: int
    engine: str
    overlap: bool | None
    load: str
    profiled: bool = False


class Throughput(NamedTuple):
    output_tokens_per_s: float


# Runs the jobs greedily, past any end-of-sequence token. Gives each one's count of output tokens.
Generate = Callable[[Sequence[Job]], list[int]]


def settings(toy: bool) -> Settings:
    return Settings(max_num_seqs=2 if toy else 64)


def mixed_load(toy: bool) -> Load:
    """More jobs than slots, and of unequal lengths, so prompts keep joining running decodes."""
    slots = settings(toy).max_num_seqs
    if toy:
        return Load("mixed", slots, [Job([1] * 4, 1), Job([1] * 3, 3), Job([1] * 5, 2)])
    draw = random.Random(0).randint
    jobs = [Job([1] * draw(64, 768), output_tokens=draw(16, 128)) for _ in range(3 * slots)]
    return Load("mixed", slots, jobs)


def loads(toy: bool) -> list[Load]:
    """The most telling first."""
    job = Job([1] * 4, output_tokens=2) if toy else Job([1] * 512, output_tokens=128)
    batches = (2,) if toy else (1, 16, 64)
    return [mixed_load(toy), *(Load("uniform", batch, [job] * batch) for batch in batches)]


@contextmanager
def model_folder(toy: bool) -> Iterator[str]:
    """It holds a config.json and nothing else."""
    config = {**load_config(LLAMA, prefer_built_in=True).fields}
    config["architectures"] = ["LlamaForCausalLM"]
    if toy:
        config |= TOY_SHAPE
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        yield folder


def warm_up(generate: Generate, load: Load) -> None:
    generate([Job(job.prompt, output_tokens=2) for job in load.jobs[: load.batch]])


def throughput(generate: Generate, load: Load) -> Throughput:
    start = time.perf_counter()
    counts = generate(load.jobs)
    seconds = time.perf_counter() - start
    if counts != [job.output_tokens for job in load.jobs]:
        raise RuntimeError("a request did not get the number of tokens that it asked for")
    return Throughput(sum(counts) / seconds)
