"""What Batchline and vLLM are both given in the engine stage, and vLLM 0.35.0's run of it."""

import os
import random
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

from baselines.interface import import_peer
from gpu_stages.stage import Stage
from harness.models import LLAMA, model_folder
from harness.workloads import BenchRequest

LLAMA_TEXT_TOKENS = 128_000  # its special tokens follow
TOY_SHAPE = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "vocab_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
}
VLLM = "vllm"
VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # or it looks for a route to a public address
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # this process has already touched CUDA
}


class Settings(NamedTuple):
    """The settings of both engines, by their names in `batchline.LLM`."""

    max_num_seqs: int
    chunk_size: int = 2048
    block_size: int = 16
    num_blocks: int = 4096
    max_model_len: int = 4096
    prefix_caching: bool = False


class Load(NamedTuple):
    """Requests that all arrive at once."""

    name: str
    batch: int  # the most that run together
    requests: list[BenchRequest]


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


# Runs the requests, and returns each one's output tokens.
Generate = Callable[[Sequence[BenchRequest]], list[list[int]]]


def settings(toy: bool) -> Settings:
    return Settings(max_num_seqs=2 if toy else 64)


def random_prompt(draw: random.Random, length: int, vocab: int) -> list[int]:
    return [draw.randrange(vocab) for _ in range(length)]


def mixed_load(toy: bool) -> Load:
    """Return more requests than slots, of unequal lengths, so prompts keep joining decodes."""
    slots = settings(toy).max_num_seqs
    if toy:
        return Load("mixed", slots, _requests([(4, 1), (3, 3), (5, 2)], toy))
    draw = random.Random(0).randint
    lengths = [(draw(64, 768), draw(16, 128)) for _ in range(3 * slots)]
    return Load("mixed", slots, _requests(lengths, toy))


def loads(toy: bool) -> list[Load]:
    """Return every load, with the most telling one first."""
    lengths = (4, 2) if toy else (512, 128)
    batches = (2,) if toy else (1, 16, 64)
    uniform = [Load("uniform", batch, _requests([lengths] * batch, toy)) for batch in batches]
    return [mixed_load(toy), *uniform]


def _requests(lengths: Sequence[tuple[int, int]], toy: bool) -> list[BenchRequest]:
    """Make a request with a prompt of its own for each pair of prompt and output lengths."""
    draw = random.Random(0)
    vocab = TOY_SHAPE["vocab_size"] if toy else LLAMA_TEXT_TOKENS
    return [BenchRequest(random_prompt(draw, prompt, vocab), output) for prompt, output in lengths]


def llama_folder(toy: bool) -> AbstractContextManager[str]:
    return model_folder({"architectures": ["LlamaForCausalLM"], **(TOY_SHAPE if toy else {})})


def warm_up(generate: Generate, load: Load) -> None:
    generate(
        [
            BenchRequest(request.prompt_ids, max_new_tokens=2)
            for request in load.requests[: load.batch]
        ]
    )


def throughput(generate: Generate, load: Load) -> Throughput:
    start = time.perf_counter()
    outputs = generate(load.requests)
    seconds = time.perf_counter() - start
    counts = list(map(len, outputs))
    if counts != [request.max_new_tokens for request in load.requests]:
        raise RuntimeError("a request did not get the number of tokens that it asked for")
    return Throughput(sum(counts) / seconds)


def vllm_trial(load: Load) -> Trial:
    return Trial(LLAMA, graphs=None, batch=load.batch, engine=VLLM, overlap=None, load=load.name)


def time_vllm(stage: Stage) -> None:
    """Time vLLM on every load. Its own process calls this."""
    os.environ.update(VLLM_ENVIRONMENT)
    with llama_folder(toy=stage.rehearse) as folder:
        generate = start_vllm(folder, settings(toy=stage.rehearse))
        for load in loads(toy=stage.rehearse):
            with stage.measuring(vllm_trial(load), required=False) as keep:
                warm_up(generate, load)
                keep(throughput(generate, load))


def start_vllm(folder: str, shared: Settings) -> Generate:
    """Start vLLM, with its compilation, graphs and scheduling ahead left at their defaults."""
    vllm = import_peer(VLLM)
    llm = vllm.LLM(
        model=folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        dtype="bfloat16",
        gpu_memory_utilization=0.8,  # only has to be free: the pool's size is given below
        max_num_seqs=shared.max_num_seqs,
        max_num_batched_tokens=shared.chunk_size,
        enable_chunked_prefill=True,
        block_size=shared.block_size,
        num_gpu_blocks_override=shared.num_blocks,
        max_model_len=shared.max_model_len,
        enable_prefix_caching=shared.prefix_caching,
    )

    def generate(requests: Sequence[BenchRequest]) -> list[list[int]]:
        prompts = [{"prompt_token_ids": request.prompt_ids} for request in requests]
        greedy = partial(vllm.SamplingParams, temperature=0, ignore_eos=True, detokenize=False)
        params = [greedy(max_tokens=request.max_new_tokens) for request in requests]
        outputs = llm.generate(prompts, params, use_tqdm=False)
        return [output.outputs[0].token_ids for output in outputs]

    return generate
