"""Output tokens/s of Batchline and of transformers' two batchers: float32, greedy, on the CPU.

Each contestant runs in a fresh process, one at a time, so that its peak memory is its own.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from pydantic import TypeAdapter

from batchline import LLM, SamplingParams
from helpers.findings import Finding, report
from helpers.peak_memory import peak_gb

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass(frozen=True)
class Job:
    prompt_ids: list[int]
    max_new_tokens: int


@dataclass(frozen=True)
class Settings:
    model: str
    slots: int
    peer_page_size: int = 64
    peer_batch_tokens: int = 512


class Run(NamedTuple):
    tokens_per_s: float
    peak_gb: float
    tokens: list[list[int]]


Workload = list[Job]
Generate = Callable[[Workload], list[list[int]]]
Contestant = Callable[[Settings, ExitStack], Generate]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET_RATIOS = {"transformers_continuous": 3.0, "transformers_static": 5.0}
TARGET_PEAK_GB = 2.0
WARM_UP = [Job([5] * 32, max_new_tokens=4), Job([6] * 8, max_new_tokens=4)]


def _draw_workload(count: int = 32) -> Workload:
    draw = np.random.default_rng(0)
    prompt_lens = draw.gamma(2, 64, count).clip(8, 512).astype(int)
    output_lens = (14 * (1 + draw.pareto(1.5, count))).clip(4, 256).astype(int)
    workload = []
    for prompt_len, output_len in zip(prompt_lens, output_lens, strict=True):
        prompt_ids = draw.integers(100, 49000, prompt_len).tolist()
        workload.append(Job(prompt_ids, max_new_tokens=int(output_len)))
    return workload


def load_workload(path: Path | None) -> Workload:
    if path is None:
        return _draw_workload()
    try:
        # json reads the encodings and byte-order marks that pydantic's own parser refuses.
        return TypeAdapter(Workload).validate_python(json.loads(path.read_bytes()))
    except (OSError, ValueError) as error:
        raise SystemExit(f"--workload {path} is not usable: {error}") from None


def batchline(settings: Settings, cleanup: ExitStack) -> Generate:
    llm = LLM(settings.model, max_num_seqs=settings.slots, backend="cpu", dtype="float32")
    llm.executor.warm_up()

    def generate(workload: Workload) -> list[list[int]]:
        prompts = [job.prompt_ids for job in workload]
        params = [
            SamplingParams(max_tokens=job.max_new_tokens, temperature=0, ignore_eos=True)
            for job in workload
        ]
        return [output.token_ids for output in llm.generate(prompts, params)]

    return generate


def _transformers_model(name: str) -> "PreTrainedModel":
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    model.generation_config.eos_token_id = None
    return model


def _pad_on_the_left(batch: Workload) -> tuple[torch.Tensor, torch.Tensor]:
    """Token ids and their attention mask, both [jobs, longest prompt]."""
    width = max(len(job.prompt_ids) for job in batch)
    ids = []
    mask = []
    for job in batch:
        padding = [0] * (width - len(job.prompt_ids))
        ids.append(padding + job.prompt_ids)
        mask.append(padding + [1] * len(job.prompt_ids))
    return torch.tensor(ids), torch.tensor(mask)


def transformers_static(settings: Settings, cleanup: ExitStack) -> Generate:
    model = _transformers_model(settings.model)

    def generate(workload: Workload) -> list[list[int]]:
        outputs = []
        for first in range(0, len(workload), settings.slots):
            batch = workload[first : first + settings.slots]
            ids, mask = _pad_on_the_left(batch)
            sequences = model.generate(
                ids,
                attention_mask=mask,
                max_new_tokens=max(job.max_new_tokens for job in batch),
                do_sample=False,
            )
            generated = sequences[:, ids.shape[1] :]
            for job, tokens in zip(batch, generated, strict=True):
                outputs.append(tokens[: job.max_new_tokens].tolist())
        return outputs

    return generate


def transformers_continuous(settings: Settings, cleanup: ExitStack) -> Generate:
    from transformers import ContinuousBatchingConfig, GenerationConfig

    batching = ContinuousBatchingConfig(
        page_size=settings.peer_page_size,
        num_blocks=16384 // settings.peer_page_size,
        max_batch_tokens=settings.peer_batch_tokens,
        max_requests_per_batch=settings.slots,
        allow_block_sharing=False,
    )
    greedy = GenerationConfig(do_sample=False, eos_token_id=-1)
    manager = _transformers_model(settings.model).init_continuous_batching(greedy, batching)
    manager.start()
    cleanup.callback(manager.stop)

    def generate(workload: Workload) -> list[list[int]]:
        ids = [
            manager.add_request(job.prompt_ids, max_new_tokens=job.max_new_tokens)
            for job in workload
        ]
        results = [manager.get_result(timeout=3600) for _ in ids]
        tokens = {result.request_id: result.generated_tokens for result in results}
        return [tokens[request_id] for request_id in ids]

    return generate


def measure(contestant: Contestant, settings: Settings, workload: Workload) -> Run:
    with ExitStack() as cleanup:
        generate = contestant(settings, cleanup)
        generate(WARM_UP)
        start = time.perf_counter()
        tokens = generate(workload)
        seconds = time.perf_counter() - start
    return Run(tokens_per_s=sum(map(len, tokens)) / seconds, peak_gb=peak_gb(), tokens=tokens)


def speed_findings(name: str, speeds: Sequence[float]) -> Iterator[Finding]:
    yield Finding(f"{name}: median output tokens/s", statistics.median(speeds))
    yield Finding(f"{name}: min output tokens/s", min(speeds))
    yield Finding(f"{name}: max output tokens/s", max(speeds))


def _against_peer(name: str, ours: Sequence[Run], theirs: Sequence[Run]) -> Iterator[Finding]:
    our_speed = statistics.median(run.tokens_per_s for run in ours)
    their_speed = statistics.median(run.tokens_per_s for run in theirs)
    yield Finding(
        name=f"{name}: Batchline's speed over it",
        value=our_speed / their_speed,
        least=TARGET_RATIOS[name],
    )
    pairs = zip(ours[0].tokens, theirs[0].tokens, strict=True)
    yield Finding(
        name=f"{name}: requests with Batchline's tokens",
        value=sum(our_tokens == their_tokens for our_tokens, their_tokens in pairs),
        least=len(ours[0].tokens),
    )


def summarise(runs_by_name: Mapping[str, Sequence[Run]]) -> Iterator[Finding]:
    for name, runs in runs_by_name.items():
        is_ours = name == "batchline"
        yield from speed_findings(name, [run.tokens_per_s for run in runs])
        yield Finding(
            name=f"{name}: peak GB",
            value=max(run.peak_gb for run in runs),
            most=TARGET_PEAK_GB if is_ours else None,
        )
        if not is_ours:
            yield from _against_peer(name, ours=runs_by_name["batchline"], theirs=runs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workload",
        type=Path,
        help="JSON list of {prompt_ids, max_new_tokens}; default: drawn",
    )
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--slots", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--peer-page-size", type=int, default=Settings.peer_page_size)
    parser.add_argument("--peer-batch-tokens", type=int, default=Settings.peer_batch_tokens)
    parser.add_argument("--csv", type=Path, help="also write the findings here")
    options = parser.parse_args()
    workload = load_workload(options.workload)
    settings = Settings(
        model=options.model,
        slots=options.slots,
        peer_page_size=options.peer_page_size,
        peer_batch_tokens=options.peer_batch_tokens,
    )

    contestants = (batchline, transformers_continuous, transformers_static)
    runs: dict[str, list[Run]] = {contestant.__name__: [] for contestant in contestants}
    for _ in range(options.repeats):
        for contestant in contestants:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                run = process.submit(measure, contestant, settings, workload).result()
            runs[contestant.__name__].append(run)
    return report(summarise(runs), options.csv)


if __name__ == "__main__":
    sys.exit(main())
