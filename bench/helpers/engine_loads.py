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
LLAMA_TEXT_TOKENS = 128_000  # its special tokens follow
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


def random_prompt(draw: random.Random, length: int, vocab: int) -> list[int]:
    return [draw.randrange(vocab) for _ in range(length)]


def mixed_load(toy: bool) -> Load:
    """More jobs than slots, and of unequal lengths, so prompts keep joining running decodes."""
    slots = settings(toy).max_num_seqs
    if toy:
        return Load("mixed", slots, _jobs([(4, 1), (3, 3), (5, 2)], toy))
    draw = random.Random(0).randint
    lengths = [(draw(64, 768), draw(16, 128)) for _ in range(3 * slots)]
    return Load("mixed", slots, _jobs(lengths, toy))


def loads(toy: bool) -> list[Load]:
    """The most telling first."""
    lengths = (4, 2) if toy else (512, 128)
    batches = (2,) if toy else (1, 16, 64)
    uniform = [Load("uniform", batch, _jobs([lengths] * batch, toy)) for batch in batches]
    return [mixed_load(toy), *uniform]


def _jobs(lengths: Sequence[tuple[int, int]], toy: bool) -> list[Job]:
    """Make a job with a prompt of its own for each pair of prompt and output lengths."""
    draw = random.Random(0)
    vocab = TOY_SHAPE["vocab_size"] if toy else LLAMA_TEXT_TOKENS
    return [Job(random_prompt(draw, prompt, vocab), output) for prompt, output in lengths]


def llama_config() -> dict[str, object]:
    fields = load_config(LLAMA, prefer_built_in=True).fields
    return {**fields, "architectures": ["LlamaForCausalLM"]}


@contextmanager
def model_folder(toy: bool) -> Iterator[str]:
    """It holds a config.json and nothing else."""
    config = llama_config() | TOY_SHAPE if toy else llama_config()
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
