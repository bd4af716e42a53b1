"""Output tokens/s of Batchline and of transformers' two batchers: one run, float32, greedy, on the CPU.

Each contestant runs in a fresh process, one at a time, so that its peak memory is its own.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from batchline import LLM, SamplingParams
from helpers.findings import Finding, report

Workload = list[tuple[list[int], int]]  # prompt and number of output tokens
Generate = Callable[[Workload], list[list[int]]]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET_RATIOS = {"transformers_continuous": 3.0, "transformers_static": 5.0}
TARGET_PEAK_GB = 2.0


class Run(NamedTuple):
    tokens_per_s: float
    peak_gb: float
    tokens: list[list[int]]


def load_workload(path: Path | None, count: int = 32) -> Workload:
    if path is not None:
        return [(row["prompt_ids"], row["max_new_tokens"]) for row in json.loads(path.read_bytes())]
    draw = np.random.default_rng(0)
    prompts = draw.gamma(2, 64, count).clip(8, 512).astype(int)
    outputs = (14 * (1 + draw.pareto(1.5, count))).clip(4, 256).astype(int)
    return [
        (draw.integers(100, 49000, n).tolist(), int(m))
        for n, m in zip(prompts, outputs, strict=True)
    ]


def batchline(options: argparse.Namespace, cleanup: ExitStack) -> Generate:
    llm = LLM(options.model, max_num_seqs=options.slots, backend="cpu", dtype="float32")
    llm.executor.warm_up()

    def generate(workload: Workload) -> list[list[int]]:
        params = [
            SamplingParams(max_tokens=count, temperature=0, ignore_eos=True)
            for _, count in workload
        ]
        return [
            output.token_ids for output in llm.generate([prompt for prompt, _ in workload], params)
        ]

    return generate


def _transformers_model(name: str) -> Any:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    model.generation_config.eos_token_id = None
    return model


def transformers_static(options: argparse.Namespace, cleanup: ExitStack) -> Generate:
    model = _transformers_model(options.model)

    def generate(workload: Workload) -> list[list[int]]:
        outputs = []
        for first in range(0, len(workload), options.slots):
            prompts, counts = zip(*workload[first : first + options.slots], strict=True)
            width = max(map(len, prompts))
            ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
            mask = torch.arange(width) >= torch.tensor(
                [[width - len(prompt)] for prompt in prompts]
            )
            rows = model.generate(
                ids, attention_mask=mask.long(), max_new_tokens=max(counts), do_sample=False
            )
            outputs += [
                row[width : width + count].tolist() for row, count in zip(rows, counts, strict=True)
            ]
        return outputs

    return generate


def transformers_continuous(options: argparse.Namespace, cleanup: ExitStack) -> Generate:
    from transformers import ContinuousBatchingConfig, GenerationConfig

    batching = ContinuousBatchingConfig(
        page_size=options.peer_page_size,
        num_blocks=16384 // options.peer_page_size,
        max_batch_tokens=options.peer_batch_tokens,
        max_requests_per_batch=options.slots,
        allow_block_sharing=False,
    )
    manager = _transformers_model(options.model).init_continuous_batching(
        GenerationConfig(do_sample=False, eos_token_id=-1), batching
    )

    manager.start()
    cleanup.callback(manager.stop)

    def generate(workload: Workload) -> list[list[int]]:
        ids = [manager.add_request(prompt, max_new_tokens=count) for prompt, count in workload]
        results = [manager.get_result(timeout=3600) for _ in ids]
        tokens = {result.request_id: result.generated_tokens for result in results}
        return [tokens[request_id] for request_id in ids]

    return generate


def measure(
    contestant: Callable[[argparse.Namespace, ExitStack], Generate], options: argparse.Namespace
) -> Run:
    with ExitStack() as cleanup:
        generate, workload = contestant(options, cleanup), load_workload(options.workload)
        generate([([5] * 32, 4), ([6] * 8, 4)])
        start = time.perf_counter()
        tokens = generate(workload)
        seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    return Run(sum(map(len, tokens)) / seconds, peak / 1e9, tokens)


def summarise(runs: dict[str, list[Run]]) -> Iterator[Finding]:
    ours = runs["batchline"]
    for name, theirs in runs.items():
        speeds = [run.tokens_per_s for run in theirs]
        for statistic in (statistics.median, min, max):
            yield Finding(f"{name}: {statistic.__name__} output tokens/s", statistic(speeds))
        yield Finding(
            f"{name}: peak GB",
            max(run.peak_gb for run in theirs),
            most=TARGET_PEAK_GB if theirs is ours else None,
        )
        if theirs is not ours:
            ratio = statistics.median(run.tokens_per_s for run in ours) / statistics.median(speeds)
            yield Finding(f"{name}: Batchline's speed over it", ratio, TARGET_RATIOS[name])
            same = sum(a == b for a, b in zip(ours[0].tokens, theirs[0].tokens, strict=True))
            yield Finding(f"{name}: requests with Batchline's tokens", same, len(ours[0].tokens))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workload", type=Path, help="JSON list of {prompt_ids, max_new_tokens}; default: drawn"
    )
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--slots", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--peer-page-size", type=int, default=64)
    parser.add_argument("--peer-batch-tokens", type=int, default=512)
    parser.add_argument("--csv", type=Path, help="also write the findings here")
    options = parser.parse_args()

    contestants = (batchline, transformers_continuous, transformers_static)
    runs: dict[str, list[Run]] = {contestant.__name__: [] for contestant in contestants}
    for contestant in contestants * options.repeats:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs[contestant.__name__].append(process.submit(measure, contestant, options).result())

    return report(summarise(runs), options.csv)


if __name__ == "__main__":
    sys.exit(main())
